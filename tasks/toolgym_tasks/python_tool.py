"""A Python interpreter as a tool, whose variables last for one episode."""

from typing import Any

from toolgym_sandboxes import Sandbox, SandboxExhaustedError, Session
from toolgym_tasks.sandboxing import Sandboxes, show_result

_TIMEOUT = 10.0
_STATE_LOST = "[the interpreter was restarted, so its variables are gone]"


class PythonTool:
    """Give the model `python`, and call `end_episode` after each episode. A sandbox opens on first use."""

    def __init__(self, sandboxes: Sandboxes) -> None:
        self.sandboxes = sandboxes
        self._open: tuple[Sandbox, Session] | None = None

    def python(self, code: str) -> str:
        """Run Python, and see its output and last value. Variables persist between calls."""
        if self._open is None:
            sandbox = self.sandboxes.pool.open()
            self._open = sandbox, sandbox.session("python")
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
