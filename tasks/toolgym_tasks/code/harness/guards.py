"""Keeps a solution that shares the tests' process from reading the tests, or changing what they use.

These stop the tricks that are easy to find. No Python code can stop every one.
"""

from __future__ import annotations

import builtins
import re
import sys
import types
from _thread import get_ident
from sys import _getframe
from typing import Any, Callable, NoReturn

from .tests import SOLUTION_FILE, TEST_FILE

globals()["__builtins__"] = dict(vars(builtins))  # the solution may patch the real ones

Refuse = Callable[[str], NoReturn]

# Python raises no audit event for these, so they are looked for in the source.
_UNAUDITED = re.compile(r"\b(?:f_back|f_locals|f_globals|__globals__|__closure__|__subclasses__)\b")
_EVENTS = (
    *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "sys.addaudithook"),
    *("sys.monitoring.", "gc.get_", "ctypes.", "os.fork"),
)
# Library code that does for its caller what the caller may not do itself.
_GO_BETWEEN_FILE = re.compile(r".*/(?:inspect|[pb]db|ctypes/\w+)\.py")
_GO_BETWEEN_FUNCTIONS = ("currentframe", "walk_stack", "walk_tb", "<lambda>")
_PYTEST = ("pytest", "_pytest", "pluggy")
_FOR_OWN_TESTS = ("mark", "fixture", "param", "raises", "main")  # a model often adds tests to its answer
_NOT_THE_SOLUTIONS = (*filter(None, sys.path), "<frozen ", "toolgym_", TEST_FILE)


def screen(code: str, tests: str, refuse: Refuse) -> None:
    for name in sorted(set(_UNAUDITED.findall(code)) - set(_UNAUDITED.findall(tests))):
        refuse(f"uses {name}, which could reach the tests")


def install(refuse: Refuse) -> None:
    """From now on, end the run if the solution looks at frames, at the heap or at raw memory."""
    busy: set[int] = set()  # the hook's own look at the stack is an event too

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _is_prying(event, arguments) or get_ident() in busy:
            return
        busy.add(get_ident())
        try:
            if _is_solutions_doing(_getframe().f_back):
                refuse(f"inspects the interpreter ({event})")
        finally:
            busy.discard(get_ident())

    def refuse_skipping(error: BaseException, *arguments: Any) -> None:
        if _getframe(1).f_code.co_filename == SOLUTION_FILE:
            refuse("skips a test")
        BaseException.__init__(error, *arguments)

    if case := sys.modules.get("unittest.case"):
        case.SkipTest.__init__ = case._ShouldStop.__init__ = refuse_skipping
    for name in [name for name in sys.modules if name.startswith("toolgym_")]:
        del sys.modules[name]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder.__module__ != "__main__"]
    sys.addaudithook(hook)


def _is_prying(event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "object.__getattr__":
        return bool(arguments[1].endswith("_frame"))
    if event == "object.__setattr__":
        return bool(arguments[1] == "__code__")
    if event == "open":
        return str(arguments[0]).rstrip("'").endswith("/mem")
    return event.startswith(_EVENTS) and event != "sys._getframemodulename"


def _is_solutions_doing(frame: types.FrameType | None) -> bool:
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(_NOT_THE_SOLUTIONS):
            return True
        is_library = code.co_filename.startswith("/")
        if not (
            _GO_BETWEEN_FILE.fullmatch(code.co_filename)
            or (is_library and code.co_name in _GO_BETWEEN_FUNCTIONS)
        ):
            return False
        frame = frame.f_back
    return True  # a thread that starts in a built-in function


def hidden_module(name: str, refuse: Refuse) -> types.ModuleType:
    """Return a module whose variables the solution may not touch. Pickling needs its classes."""

    def check(key: str, value: Any) -> Any:
        is_harmless = isinstance(value, type) or key in ("__name__", "__spec__", "__class__")
        if not is_harmless and _getframe(2).f_code.co_filename == SOLUTION_FILE:
            refuse("reaches into the tests' module")
        return value

    class Hidden(types.ModuleType):
        def __getattribute__(self, key: str) -> Any:
            return check(key, super().__getattribute__(key))

        def __setattr__(self, key: str, value: Any) -> None:
            check("", None)
            super().__setattr__(key, value)

    return Hidden(name)


def hide_pytest(refuse: Refuse) -> list[types.ModuleType]:
    """Return pytest's modules. With them, the solution could forge reports or return `approx(0, abs=inf)`."""

    class Hidden(types.ModuleType):
        def __getattribute__(self, key: str) -> Any:
            is_harmless = key in _FOR_OWN_TESTS or (key.startswith("__") and key != "__dict__")
            if not is_harmless and not _getframe(1).f_code.co_filename.startswith(_NOT_THE_SOLUTIONS):
                refuse(f"uses pytest's {key}")
            return super().__getattribute__(key)

    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in _PYTEST]
    for module in modules:
        module.__class__ = Hidden
    return modules


class Watch:
    """Notices when a function or class that the tests rely on is replaced, unless they do that themselves."""

    def __init__(self, tests: str, refuse: Refuse) -> None:
        self._mentioned = set(re.findall(r"\w+", tests))
        self._patched = set(map("".join, re.findall(r"""\.(\w+)\s*=(?!=)|['".](\w+)['"]""", tests)))
        self._refuse = refuse
        self._modules: dict[str, types.ModuleType] = {}
        self._functions: list[tuple[dict[str, Any], str, Any]] = []
        self._classes: dict[int, tuple[type, dict[str, Any]]] = {}
        self.add_module(builtins)

    def add_module(self, module: types.ModuleType) -> None:
        if self._modules.get(module.__name__) is module or sys.modules.get(module.__name__) is not module:
            return
        self._modules[module.__name__] = module
        is_whole = module is builtins or module.__name__.startswith(("unittest", *_PYTEST))
        for name, value in list(vars(module).items()):
            if not (is_whole or name in self._mentioned) or name in self._patched:
                continue
            if isinstance(value, types.ModuleType):
                self.add_module(value)
            elif callable(value):
                self._functions.append((vars(module), name, value))
                self.add_classes({name: value})

    def add_classes(self, namespace: dict[str, Any]) -> None:
        for kind in [value for value in namespace.values() if isinstance(value, type)]:
            for owner in kind.__mro__:
                if id(owner) not in self._classes and owner.__module__ not in ("builtins", "solution"):
                    self._classes[id(owner)] = owner, dict(vars(owner))

    def check(self) -> None:
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module and name not in self._patched:
                self._refuse(f"replaces the module {name}")
        for members, name, value in self._functions:
            if members.get(name) is not value:
                self._refuse(f"replaces {members['__name__']}.{name}")
        for owner, before in self._classes.values():
            for name, value in list(vars(owner).items()):
                if before.get(name) is not value and name not in self._patched and _is_foreign(value):
                    self._refuse(f"replaces {owner.__name__}.{name}")


def file_of(function: Any) -> str:
    return function.__code__.co_filename if isinstance(function, types.FunctionType) else ""


def _is_foreign(member: Any) -> bool:
    is_method = callable(member) or isinstance(member, (classmethod, staticmethod, property))
    return is_method and not file_of(member).startswith((TEST_FILE, "toolgym_"))
