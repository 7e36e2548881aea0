"""Reads a test module to judge whether two processes can run it as one would."""

import ast
import builtins
import functools
import re
from collections.abc import Iterator

from toolgym_tasks.code.steps import Step
from toolgym_tasks.python_syntax import parse_python

# Tests share no state through these modules, but for `_UNSAFE_NAMES`, and their values can be copied.
_SAFE_MODULES = """
    __future__ asyncio base64 bisect builtins calendar cmath collections concurrent contextlib copy csv
    datetime decimal fractions functools hashlib heapq io itertools json math numpy operator os pandas pathlib
    pytest random re shutil signal solution statistics string sys tempfile textwrap time typing unittest
"""
_UNSAFE_NAMES = re.compile(
    r"environ|putenv|chdir|getcwd|cwd|AsyncMock|IsolatedAsyncioTestCase|"
    r"umask|argv|modules|setrecursionlimit|tzset|(?:get|set|local)context|setstate|abc"
    r"|setenv|delenv|syspath_prepend|deprecated_call"
    r"|warns|assertWarns\w*|assert(?:No)?Logs|assertIs(?:Not)?|gather|create_task|Pattern|Match|__\w+__"
)
_SHARING_FIXTURES = {"caplog", "recwarn", "mocker", "tmpdir", "tmpdir_factory"}
_CROSSING_NAMES = {"__name__", "__doc__", "__dict__", "__init__", "__import__"}
_INSPECTING = {"type", "id", "hash", "vars", "dir", "callable", "issubclass"}
_CLASS_CHECKS = {"isinstance", "assertIsInstance", "assertNotIsInstance"}
_COPIED_TYPES = """
    bool int float complex str bytes bytearray list tuple dict set frozenset range deque Counter OrderedDict
    Fraction Decimal date datetime timedelta ndarray DataFrame Series Timestamp
"""
_CONSOLE = re.compile(r"(?:sys\.)?std(?:in|out|err)|(?:builtins\.)?(?:input|print)")
_CHANGING = {"append", "extend", "insert", "pop", "remove", "clear", "add", "discard", "update", "sort"}
_DISPLAYS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_NOT_PLAIN = (ast.Attribute, ast.Assign, ast.NamedExpr, ast.ClassDef, ast.With, ast.Lambda)


def is_plain(steps: tuple[Step, ...]) -> bool:
    """Whether the tests only call functions and compare the results, so that no trial is needed."""
    nodes = _nodes(steps)
    makes_objects = any(isinstance(node, ast.Call) and _last_name(node.func)[:1].isupper() for node in nodes)
    return not (
        makes_objects or any(isinstance(node, _NOT_PLAIN) for node in nodes)
    ) and not need_for_one_process(steps)


@functools.lru_cache(maxsize=1024)
def need_for_one_process(steps: tuple[Step, ...]) -> str | None:
    """Return what the tests do that works only in the solution's own process."""
    return next(_Reading(_nodes(steps)).needs(), None)


def _nodes(steps: tuple[Step, ...]) -> list[ast.AST]:
    body = parse_python("\n".join(step.source for step in steps))
    return [node for statement in body for node in ast.walk(statement)]


class _Reading:
    def __init__(self, nodes: list[ast.AST]) -> None:
        self._nodes = nodes
        self._calls = [node for node in nodes if isinstance(node, ast.Call)]
        self._assignments = [
            (ast.unparse(target), node)
            for node in nodes
            if isinstance(node, ast.Assign)
            for target in node.targets
        ]
        self._containers = {name for name, node in self._assignments if isinstance(node.value, _DISPLAYS)}
        self._coroutines = [node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)]
        self._imports = dict(_imports(nodes))
        self._own = {
            *vars(builtins),
            *(name for name, module in self._imports.items() if module != "solution"),
        }
        for node in nodes:
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                    self._own.add(name)

    def needs(self) -> Iterator[str]:
        yield from (f"use {name}" for name in self._imports.values() if name not in _SAFE_MODULES.split())
        seeds = [call for call in self._calls if _last_name(call.func) == "seed"]
        draws = [call for call in self._calls if call not in seeds and "random." in ast.unparse(call.func)]
        if len(seeds) > bool(draws):  # one seed may be for the tests' own inputs
            yield "seed a random generator"
        for node in self._nodes:
            if need := self._of_call(node) if isinstance(node, ast.Call) else self._of_other(node):
                yield need
        yield from (
            f"share {name} with the solution" for name in sorted(self._containers) if self._is_shared(name)
        )

    def _of_call(self, call: ast.Call) -> str | None:
        name, text = _last_name(call.func), ast.unparse(call.func)
        first = call.args[0] if call.args else None
        if re.search(r"\bpatch(?:\.\w+)?$|^setattr$|\.(?:set|del)(?:attr|item)$", text):
            is_dotted = name == "patch" or isinstance(first, ast.Constant)
            target = ".".join(ast.unparse(part).strip("'") for part in call.args[: 1 if is_dotted else 2])
            return None if _CONSOLE.fullmatch(target) else f"patch {target}"
        if name == "raises" and first and "SystemExit" in ast.unparse(first):
            return "expect an exit"
        if name in _CLASS_CHECKS and not all(map(self._is_checkable, call.args[1:2])):
            return "check an object's class"
        if name in ("copy", "deepcopy") and first and ast.unparse(first) not in self._containers:
            return None if isinstance(first, _DISPLAYS) else "copy an object"
        if any(_is_given(function, call) for function in self._coroutines):
            return "pass a coroutine function to the solution"
        if text in _INSPECTING and call not in self._plain_type_checks:
            return f"call {text}"
        if name in _CHANGING and isinstance(call.func, ast.Attribute) and self._is_held(call.func.value):
            is_last = all(other.lineno <= call.lineno for other in self._nodes if isinstance(other, ast.stmt))
            return None if is_last else "change a container that the solution holds"
        return None

    def _of_other(self, node: ast.AST) -> str | None:
        match node:
            case ast.Attribute(attr=name) | ast.alias(name) if _UNSAFE_NAMES.fullmatch(name):
                return None if name in _CROSSING_NAMES else f"use {name}"
            case ast.arg(name) if name in _SHARING_FIXTURES:
                return f"use {name}"
            case ast.Attribute(ast.Name(module), ctx=ast.Store() | ast.Del()) if module in self._imports:
                return None if _CONSOLE.fullmatch(ast.unparse(node)) else f"set {ast.unparse(node)}"
            case ast.Subscript(container, ctx=ast.Store() | ast.Del()) if self._is_held(container):
                return "change a container that the solution holds"
            case ast.withitem(manager) if _root(manager) not in self._own and any(
                _is_given(name, manager) for name in self._containers
            ):
                return "give a container to a context manager"
            case ast.ClassDef(bases=bases) if any(_root(base) not in self._own for base in bases):
                return "subclass the solution's class"
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) if not _is_checkable_identity(
                left, right
            ):
                return "compare objects by identity"
        return None

    @functools.cached_property
    def _plain_type_checks(self) -> set[ast.AST]:
        """The `type(x)` of each `type(x) is int`."""
        comparisons = (node for node in self._nodes if isinstance(node, ast.Compare))
        return {node.left for node in comparisons if _last_name(node.comparators[0]) in _COPIED_TYPES.split()}

    def _is_checkable(self, kinds: ast.expr) -> bool:
        return all(
            _last_name(kind) in _COPIED_TYPES.split()
            or _root(kind) not in self._own
            or re.search("Error|Exception", _last_name(kind))
            for kind in (kinds.elts if isinstance(kinds, ast.Tuple) else [kinds])
        )

    def _is_held(self, container: ast.expr) -> bool:
        """Whether it is an attribute or the solution's global, of which the tests get only a copy."""
        if isinstance(container, ast.Subscript):
            return self._is_held(container.value)
        if isinstance(container, ast.Attribute):
            is_librarys = self._imports.get(_root(container), "solution") != "solution"
            return ast.unparse(container.value) not in ("self", "cls") and not is_librarys
        return isinstance(container, ast.Name) and container.id not in self._own

    def _is_shared(self, container: str) -> bool:
        """Whether the solution may keep this argument: later, the tests use what took it, and examine it."""
        for holder, statement in self._holders(container):
            later = [node for node in self._nodes if getattr(node, "lineno", 0) > statement.lineno]
            uses = (_receiver(node) for node in later)
            if holder in uses and any(_examines(node, container) for node in later):
                return True
        return False

    def _holders(self, container: str) -> Iterator[tuple[str, ast.stmt | ast.expr]]:
        for name, assignment in self._assignments:
            if _is_given(container, assignment.value) and _root(assignment.value) not in self._own - {
                "candidate",
                "self",
            }:
                yield name, assignment
            elif "." in name and _names(assignment.value, container):
                yield name.rpartition(".")[0], assignment
        own = {"self", *self._imports, *self._containers}
        for call in self._calls:
            receiver = ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else "self"
            if receiver not in own and _is_given(container, call):
                yield receiver, call


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yield each imported name with its top-level module."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = getattr(node, "module", None) or alias.name
                yield (
                    alias.asname or alias.name.partition(".")[0],
                    "abc" if module.endswith(".abc") else module.partition(".")[0],
                )


def _is_checkable_identity(left: ast.expr, right: ast.expr) -> bool:
    """`x is None`, `type(x) is int` and `f(xs) is xs` all hold across processes."""
    is_returned = isinstance(left, ast.Call) and any(
        _is_given(ast.unparse(right), part) for part in ast.walk(left)
    )
    return is_returned or isinstance(right, ast.Constant) or _last_name(right) in _COPIED_TYPES.split()


def _is_given(name: str, call: ast.AST) -> bool:
    arguments = (
        [*call.args, *(keyword.value for keyword in call.keywords)] if isinstance(call, ast.Call) else []
    )
    return any(_names(argument, name) for argument in arguments)


def _names(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and _last_name(node) == name.rpartition(".")[2]


def _examines(node: ast.AST, container: str) -> bool:
    """Whether `node` changes the container, or checks it against anything but the solution's results."""
    match node:
        case ast.Call(ast.Attribute(value=changed, attr=name)) if name in _CHANGING:
            return _names(changed, container)
        case ast.Subscript(changed, ctx=ast.Store() | ast.Del()):
            return _names(changed, container)
        case ast.Assert(checked):
            operands = [checked]
        case ast.Call(function, operands) if _last_name(function).startswith("assert"):
            pass
        case _:
            return False
    parts = [part for operand in operands for part in ast.walk(operand)]
    calls = [
        part for part in parts if isinstance(part, ast.Call) and not hasattr(builtins, _last_name(part.func))
    ]
    is_compared_with_result = bool(calls) and not isinstance(operands[0], ast.BoolOp)
    return not is_compared_with_result and any(_names(part, container) for part in parts)


def _receiver(node: ast.AST) -> str | None:
    """Return the object that `node` makes do something."""
    match node:
        case (
            ast.Call(ast.Name("next" | "list"), [argument, *_])
            | ast.For(iter=argument)
            | ast.withitem(argument)
        ):
            return ast.unparse(argument)
        case ast.Call(ast.Attribute(value=function) | function):
            return ast.unparse(function)
    return None


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return _last_name(node)
