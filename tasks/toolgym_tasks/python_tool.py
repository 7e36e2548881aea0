"""A Python interpreter as a tool, whose variables last for one episode."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolgym import ChatEnv, InputError, Task
from toolgym.arguments import Flag, checked
from toolgym.data.load import Data
from toolgym.data.sources import Rows
from toolgym_sandboxes import Limits, Sandbox, SandboxExhaustedError, Session
from toolgym_tasks.row_files import Files, put_files, read_files
from toolgym_tasks.sandboxing import Sandboxes, read_limits, show_result

_TIMEOUT = 10.0
_STATE_LOST = "[the interpreter was restarted, so its variables are gone]"


class PythonToolEnv(ChatEnv):
    """With `python=True`, the model gets an interpreter in a sandbox, with the row's `files` beside it."""

    @checked
    def __init__(
        self,
        data: Data,
        *,
        python: Flag = False,
        sandbox: str = "auto",
        image: str | None = None,
        limits: Limits | Mapping[str, int] | None = None,
        packages: Iterable[str] = (),
        tools: Iterable[Callable[..., Any]] = (),
        **kwargs: Any,
    ) -> None:
        if packages and not python:
            raise InputError("packages applies only with python=true")
        self._interpreter = _Interpreter(Sandboxes(sandbox, image, limits, packages)) if python else None
        self._disk_mb = read_limits(limits).disk_mb
        super().__init__(
            data, tools=[*tools, *([self._interpreter.python] if self._interpreter else [])], **kwargs
        )

    def _before_begin(self, task: Task) -> None:
        if self._interpreter:
            rows_file = self._tasks.file if isinstance(self._tasks, Rows) else None
            self._interpreter.files = read_files(task, rows_file, self._disk_mb)

    def end(self) -> None:
        if self._interpreter:
            self._interpreter.end_episode()

    def close(self) -> None:
        super().close()
        if self._interpreter:
            self._interpreter.sandboxes.release()


class _Interpreter:
    """It opens a sandbox only when the model first calls the tool."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self.sandboxes = sandboxes
        self.files: Files = {}
        self._open: tuple[Sandbox, Session] | None = None

    def python(self, code: str) -> str:
        """Run Python, and see its output and last value. Variables persist between calls."""
        if self._open is None:
            sandbox = self.sandboxes.pool.open()
            self._open = sandbox, sandbox.session("python")
            put_files(sandbox, self.files)
        try:
            result = self._open[1].run(code, timeout=_TIMEOUT)
        except SandboxExhaustedError:
            self.end_episode()
            return _STATE_LOST
        return "\n".join([_STATE_LOST] * result.ended + [show_result(result, _TIMEOUT)])

    def end_episode(self) -> None:
        if self._open:
            self._open[0].close()
        self._open = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}
