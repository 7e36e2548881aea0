"""Keeps a solution that shares the tests' process from deciding their comparisons, as a proxy cannot.

The tests are rewritten to show each operand to `_seen`, which wraps the comparison methods of every class
in it that is not a library's or the tests' own.
"""

from __future__ import annotations

import ast
import builtins
import functools
import os
import sys
import types
import weakref
from contextlib import suppress
from copy import copy
from gc import get_referents
from sys import _getframe
from typing import Any, Callable, Iterator

from .guards import file_of
from .tables import equals_of
from .tests import SOLUTION_FILE, TEST_FILE, is_failed_check
from .values import attribute_names, state_of

globals()["__builtins__"] = dict(vars(builtins))  # the solution may patch the real ones

_COMPARISONS = [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "contains")]
# With a plain value these may give another of the solution's objects. `abs(result - 3.0)` may not.
_SCALING = [f"__{side}{name}__" for side in ("", "r") for name in ("add", "mul", "truediv", "pow")]
_DIFFERENCES = [f"__{side}{name}__" for side in ("", "r") for name in ("sub", "floordiv", "mod", "xor")]
_METHODS = [*_COMPARISONS, *_SCALING, *_DIFFERENCES]
_ATOMS = frozenset([type(None), bool, int, float, str, bytes])
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
# Library classes that equal almost anything, and the word by which tests ask for them.
_AGREEABLE = {"_ANY": "ANY", "ApproxBase": "approx", "ApproxScalar": "approx"}


def rewritten(tree: ast.Module) -> ast.Module:
    """Pass the operands of comparisons, arithmetic and calls in assertions through `_seen`.

    Context managers pass through `_Strict`, and methods such as `assert_called_with` through `_assertion`.
    """
    nodes = list(ast.walk(tree))
    checks = [node for node in nodes if isinstance(node, ast.Assert) or _called(node).startswith("assert")]
    for call in {node for check in checks for node in ast.walk(check) if isinstance(node, ast.Call)}:
        call.args = [_shown(argument) for argument in call.args]
    for node in nodes:
        if isinstance(node, ast.withitem) and "AssertionError" not in ast.dump(node):
            node.context_expr = _through("strict", node.context_expr)
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and (node.func.attr.startswith("assert_") or node.func.attr == "equals")
        ):
            node.func = _through("assertion", node.func.value, ast.Constant(node.func.attr))
        elif isinstance(node, ast.Compare):
            node.left, node.comparators = _shown(node.left), [*map(_shown, node.comparators)]
        elif isinstance(node, ast.BinOp):
            node.left, node.right = _shown(node.left), _shown(node.right)
    return ast.fix_missing_locations(tree)


def _called(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", "") or getattr(function, "id", ""))


def _shown(operand: ast.expr) -> ast.expr:
    return operand if isinstance(operand, (ast.Constant, ast.Starred)) else _through("seen", operand)


def _through(helper: str, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(f"__{helper}__", ast.Load()), [*arguments], []), arguments[0])


def builtins_for(tests: str) -> dict[str, Any]:
    unwanted = {name for name, word in _AGREEABLE.items() if word not in tests}
    seen, assertion = functools.partial(_seen, unwanted), functools.partial(_assertion, unwanted)
    return {"__seen__": seen, "__assertion__": assertion, "__strict__": _Strict, "map": _map}


class _Strict:
    """A context manager that cannot swallow a failed assertion."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        return self._manager.__enter__()

    def __exit__(self, *outcome: Any) -> bool:
        return bool(self._manager.__exit__(*outcome)) and not is_failed_check(outcome[1])

    async def __aenter__(self) -> Any:
        return await self._manager.__aenter__()

    async def __aexit__(self, *outcome: Any) -> bool:
        return bool(await self._manager.__aexit__(*outcome)) and not is_failed_check(outcome[1])


def _assertion(unwanted: set[str], owner: Any, name: str) -> Any:
    """A mock compares the arguments that it was given, and the solution may have replaced its methods."""
    _seen(unwanted, getattr(owner, "mock", owner) if isinstance(owner, types.FunctionType) else owner)
    for kind in type(owner).__mro__[1:]:  # each mock has a class of its own
        if kind.__module__ == "unittest.mock" and name in vars(kind):
            return vars(kind)[name].__get__(owner)
    return equals_of(owner, owner.equals) if name == "equals" else getattr(owner, name)


def _map(function: Callable[..., Any], *iterables: Any) -> Iterator[Any]:
    """In a generator, a StopIteration from `function` is an error, and does not quietly end a test's loop."""
    return (function(*arguments) for arguments in zip(*iterables))


def _seen(unwanted: set[str], value: Any) -> Any:
    level = [value]
    visited: set[int] = set()
    kinds: dict[int, type] = {}
    while level:
        fresh = {id(item): item for item in level if type(item) not in _ATOMS and id(item) not in visited}
        visited.update(fresh)
        data = [item for item in fresh.values() if not issubclass(type(item), _NOT_DATA)]
        for item in data:
            kind = item.__class__ if type(item) in weakref.ProxyTypes else type(item)
            kinds[id(kind)] = kind
        level = get_referents(*data) if data else []
    for owner in (owner for kind in kinds.values() for owner in kind.__mro__):
        for name in _METHODS:
            method = vars(owner).get(name)
            if method is not None and (owner.__name__ in unwanted or not _is_trusted(owner, method)):
                _wrap(owner, name, method)
    return value


def _is_trusted(owner: type, method: Any) -> bool:
    if file_of(method).startswith(TEST_FILE) or getattr(method, "__objclass__", None) is owner:
        return True
    module = None if owner.__module__ == "solution" else sys.modules.get(owner.__module__)
    return getattr(module, owner.__name__, None) is owner and file_of(method) != SOLUTION_FILE


def _wrap(owner: Any, name: str, method: Any) -> None:
    def wrapper(self: Any, other: Any) -> Any:
        own = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        if _getframe(1).f_code.co_filename == SOLUTION_FILE:
            return own(other)
        if name == "__contains__":
            return own(other) and not _holds_noise(own, other)
        if type(other).__module__ != "solution" and owner not in type(other).__mro__:
            if name in _SCALING and type(scaled := own(other)).__module__ == "solution":
                return scaled
            return getattr(super(owner, self), name, lambda _: NotImplemented)(other)
        result, if_equal = own(other), name == "__eq__"
        if name in ("__eq__", "__ne__") and result is not NotImplemented and bool(result) == if_equal:
            return if_equal == _is_believable(lambda item: bool(own(item)) == if_equal, self, other)
        return result

    if file_of(method) != __name__:
        with suppress(TypeError):  # a compiled class cannot be changed, by the solution either
            type.__setattr__(owner, name, wrapper)


def _holds_noise(contains: Callable[[Any], Any], item: Any) -> bool:
    with suppress(Exception):
        return bool(
            contains(os.urandom(8).hex() if isinstance(item, str) else int.from_bytes(os.urandom(7), "big"))
        )
    return False


def _is_believable(equals: Callable[[Any], bool], first: Any, second: Any) -> bool:
    """Objects that hold other data may be equal, if `__eq__` can tell `second` from a scrambled copy."""
    with suppress(Exception):
        if state_of(first) == state_of(second):
            return True
    try:
        scrambled = copy(second)
        for name in attribute_names(second) if scrambled is not second else ():
            object.__setattr__(scrambled, name, object())
    except Exception:  # noqa: BLE001  the solution's class may refuse
        return False
    with suppress(Exception):
        return not equals(scrambled)
    return True
