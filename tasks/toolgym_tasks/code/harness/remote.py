"""A proxy for an object in the other process, and the operations that it forwards."""

from __future__ import annotations

import functools
import importlib
import operator
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

from .tables import equals_of
from .tests import is_failed_check

if TYPE_CHECKING:
    from .link import Link


@functools.lru_cache(maxsize=None)
def _event_loop() -> Any:
    return importlib.import_module("asyncio").new_event_loop()


_UNARY: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (iter, next, len, reversed, str, repr, bool, int, float, abs)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "index")},
    "enter": lambda target: target.__enter__(),
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor")
_ORDER = ("lt", "le", "gt", "ge")
OPERATIONS: dict[str, Callable[..., Any]] = {
    **_UNARY,
    **{name: getattr(operator, name) for name in (*_ARITHMETIC, *_ORDER)},
    "call": lambda target, keywords, *arguments: target(*arguments, **keywords),
    "await": lambda coroutine: _event_loop().run_until_complete(coroutine),
    "exit": lambda target, kind, error: target.__exit__(kind, error, None),
    "contains": lambda target, item: item in target,
    "getattr": getattr,
    "setattr": setattr,
    "eq": lambda first, second: bool(first == second),
}


class Remote:
    """A comparison with a plain value is never forwarded, since the solution's object could lie."""

    __slots__ = ("_link", "_number")
    _link: Link
    _number: int

    def __init__(self, link: Link, number: int) -> None:
        object.__setattr__(self, "_link", link)
        object.__setattr__(self, "_number", number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._link.ask("call", self, keywords, *arguments)

    def __getattr__(self, name: str) -> Any:
        # Through special names such as `__array__`, the solution could control a library's comparison.
        if name.startswith("__") and name not in ("__name__", "__dict__"):
            raise AttributeError(name)
        value = self._link.ask("getattr", self, name)
        return equals_of(self, value) if name == "equals" and isinstance(value, Remote) else value

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self._link.ask("getattr", self, "__doc__")

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __contains__(self, item: Any) -> bool:
        try:
            members = self._link.ask("iter", self)
        except TypeError:  # not iterable, like a trie. Trust it only if it denies holding a random value.
            noise = os.urandom(8).hex() if isinstance(item, str) else int.from_bytes(os.urandom(7), "big")
            with suppress(TypeError):
                if self._link.ask("contains", self, noise):
                    return False
            return bool(self._link.ask("contains", self, item))
        return any(each == item for each in members)

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if not isinstance(other, Remote):
            is_plain, value = self._link.ask("plain", self)
            return bool(is_plain is True and not isinstance(value, Remote) and value == other)
        # Two proxied objects must also hold the same data, in case `__eq__` always returns true.
        state = self._link.ask("state", self)
        return (
            self._link.ask("eq", self, other) is True
            and bool(state)
            and state == self._link.ask("state", other)
        )

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        """The solution's context manager may not swallow a failed assertion."""
        return bool(self._link.ask("exit", self, kind, error)) and not is_failed_check(error)

    def __hash__(self) -> int:
        return 0  # equal objects must hash alike, and only `__eq__` can tell which are equal


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._link.ask(operation, self, *arguments)


def _ordering(operation: str) -> Callable[..., Any]:
    def compare(self: Remote, other: Any) -> Any:
        return self._link.ask(operation, self, other) if isinstance(other, Remote) else NotImplemented

    return compare


def _arithmetic(operation: str, reflected: bool) -> Callable[..., Any]:
    def apply(self: Remote, other: Any) -> Any:
        # `abs(result - 3.0) < 1e-6` must not let the result choose the difference.
        if not isinstance(other, Remote) and operation not in ("mul", "pow"):
            return NotImplemented
        result = self._link.ask(operation, *((other, self) if reflected else (self, other)))
        return result if isinstance(other, Remote) or isinstance(result, Remote) else NotImplemented

    return apply


for _name in _UNARY:
    setattr(Remote, f"__{_name}__", _forwarding(_name))
for _name in _ORDER:
    setattr(Remote, f"__{_name}__", _ordering(_name))
for _name in _ARITHMETIC:
    setattr(Remote, f"__{_name.rstrip('_')}__", _arithmetic(_name, reflected=False))
    setattr(Remote, f"__r{_name.rstrip('_')}__", _arithmetic(_name, reflected=True))
