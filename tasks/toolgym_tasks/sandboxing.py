"""What tasks that run code have in common: their sandbox settings, and how a result is shown to the model."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolgym.errors import InputError, suggestion
from toolgym_sandboxes import Limits, Result, SandboxPool


class Sandboxes:
    """An env's reference to the pool that envs with the same settings share. A bad backend fails at once."""

    def __init__(
        self,
        backend: str,
        image: str | None,
        limits: Limits | Mapping[str, int] | None,
        packages: Iterable[str] = (),
        harness: tuple[str, ...] = (),
    ) -> None:
        self.settings = backend, image, read_limits(limits), harness, read_packages(packages)
        self.backend = self.pool.backend

    @functools.cached_property
    def pool(self) -> SandboxPool:
        return SandboxPool.shared(*self.settings)

    def release(self) -> None:
        vars(self).pop("pool", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pool"}


def read_packages(packages: Iterable[str]) -> tuple[str, ...]:
    """A command line may give them as one text, with commas between."""
    listed = re.split(r",\s*(?=[A-Za-z][^\]]*(?:\[|$))", packages) if isinstance(packages, str) else packages
    return tuple(sorted(set(listed) - {""}))


def read_limits(limits: Limits | Mapping[str, int] | None) -> Limits:
    if isinstance(limits, Limits):
        return limits
    if not isinstance(limits, Mapping | None):
        raise InputError(f"limits must map names such as memory_mb to numbers, not {limits!r}")
    known = [field.name for field in dataclasses.fields(Limits)]
    for name in limits or ():
        if name not in known:
            raise InputError(f"there is no limit {name}; {suggestion(name, known)}")
    return Limits(**limits or {})


def show_result(result: Result, timeout: float) -> str:
    parts = [result.stdout.rstrip("\n"), result.stderr.rstrip("\n")]
    if result.limit:  # it comes first, since a long output is truncated at its end
        cause = f"after {timeout:g} s" if result.limit == "time" else "for too much output"
        parts.insert(0, f"[stopped {cause}]")
    elif result.exit_code:
        parts.append(f"[exit status {result.exit_code}]")
    return "\n".join(filter(None, parts)) or "[no output]"
