"""A row's files, as Python tests have them: the solution may read them, but not change them unnoticed."""

from __future__ import annotations

import ast
import base64
import builtins
import ctypes
import os
import select
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from . import comparisons

_MODIFY, _ATTRIB, _DELETE_SELF, _MOVE_SELF = 0x2, 0x4, 0x400, 0x800  # inotify's events


class GivenFiles:
    """The solution runs as the files' owner, so it could undo their mode. The kernel reports if it does."""

    def __init__(self) -> None:
        self._events: list[int] = []
        self._modules: dict[str, Path] = {}
        self._contents: dict[Path, bytes] = {}
        self._one_process = False

    def write(self, encoded: dict[str, str], one_process: bool) -> None:
        self._one_process = one_process
        for name, text in encoded.items():
            path = Path(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content := base64.b64decode(text))
            path.chmod(0o444)
            if path.suffix == ".py":
                self._contents[path] = content
                self._modules[".".join(path.with_suffix("").parts)] = path
                self._modules.update(
                    {".".join(up.parts): up / "__init__.py" for up in path.parents if up.parts}
                )
        self._folder = Path.cwd()
        sys.meta_path.append(self)
        if sys.platform == "linux":
            self._watch([Path(name) for name in encoded])

    def have_changed(self) -> bool:
        return bool(self._events and select.select(self._events, [], [], 0)[0])

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        """Modules come from memory. With their folder on the path, the tests might import the solution's."""
        if name not in self._modules:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=self._modules[name].name == "__init__.py")

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: types.ModuleType) -> None:
        path = self._modules[module.__name__]
        module.__file__ = str(self._folder / path)
        origin = f"toolgym_files/{path}"  # by which the guards tell this code from the solution's
        tree = ast.parse(source := self._contents.get(path, b""), origin)
        if self._one_process:  # it may make the tests' comparisons for them
            tree = comparisons.rewritten(tree)
            helpers = comparisons.builtins_for(source.decode(errors="replace"))
            vars(module)["__builtins__"] = {**vars(builtins), **helpers}
        exec(compile(tree, origin, "exec", dont_inherit=True), vars(module))

    def _watch(self, files: list[Path]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        gone = _DELETE_SELF | _MOVE_SELF
        masks = {folder: gone for file in files for folder in file.parents if folder.parts}
        masks.update(dict.fromkeys(files, gone | _MODIFY | _ATTRIB))
        events = libc.inotify_init1(os.O_CLOEXEC)
        if events < 0 or any(libc.inotify_add_watch(events, bytes(path), masks[path]) < 0 for path in masks):
            raise OSError(f"inotify: {os.strerror(ctypes.get_errno())}")
        self._events.append(events)
