"""When a fast path fails, in its trial or later in use, its reference twin takes over."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from toolgym.errors import ToolgymError, describe

P = ParamSpec("P")
T = TypeVar("T")
logger = logging.getLogger(__name__)

_TOLERANCE = {False: 2e-3, True: 5e-2}  # of the largest value, by whether the arithmetic is bfloat16
# Only CUDA's caching allocator raises an error of its own type.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")


@dataclass
class FastPath:
    """It warns once, however often it fails."""

    name: str
    failed: bool = False

    def passes(self, trial: Callable[[], object]) -> bool:
        try:
            trial()
        except Exception as error:  # noqa: BLE001  whatever failed, the reference path remains
            self.give_up(error, "its trial failed")
            return False
        return True

    def or_else(self, fast: Callable[P, T], reference: Callable[P, T]) -> Callable[P, T]:
        """Return a function that calls `fast` until that fails, and `reference` from then on."""
        usable = True

        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            nonlocal usable
            if usable:
                try:
                    return fast(*arguments, **keywords)
                except Exception as error:
                    if not _is_the_paths_fault(error):
                        raise
                    usable = False
                    self.give_up(error)
            return reference(*arguments, **keywords)

        return call

    def give_up(self, error: Exception, what_happened: str = "it failed") -> None:
        if not self.failed:
            logger.warning(
                "Going on without %s, since %s: %s", self.name, what_happened, describe(error, 200)
            )
        self.failed = True


def require_alike(found: Tensor, expected: Tensor, bfloat16: bool) -> None:
    gap = float((found - expected).abs().max() / expected.abs().max())
    if not gap <= _TOLERANCE[bfloat16]:
        raise ArithmeticError(f"it differs from the reference path by {gap:.2g} of the largest value")


def require_same_gradients(outputs: list[Tensor], inputs: list[Tensor], bfloat16: bool) -> None:
    results = [[each, *torch.autograd.grad(each.float().square().sum(), inputs)] for each in outputs]
    for found, expected in zip(*results, strict=True):
        require_alike(found.detach(), expected.detach(), bfloat16)


def is_out_of_memory(error: BaseException) -> bool:
    """In this process. An error of ours may only be quoting a server, a rank or a sandbox."""
    if isinstance(error, ToolgymError):
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


def _is_the_paths_fault(error: Exception) -> bool:
    """A reference path needs no less memory, and activation checkpointing ends a recomputation by raising."""
    return not is_out_of_memory(error) and type(error).__module__ != torch.utils.checkpoint.__name__
