"""Child processes that cannot outlive this one, however it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

# The shell becomes the command, and leaves a watcher that ends their process group once our pipe closes.
_WATCHED = """exec 3<&0 </dev/null; (trap '' INT TERM; read _ <&3; kill -KILL 0) & exec "$@" 3<&-"""


class Child:
    """It has a session of its own, so Ctrl-C reaches only this process, which may still need it."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None = None,
        keep: Sequence[int] = (),
    ) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "toolgym-child", *command],
            stdin=subprocess.PIPE,
            stdout=log or sys.__stderr__,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment},
            pass_fds=keep,
            start_new_session=True,
        )
        self.pid = self._process.pid

    def how_it_ended(self, wait: float = 0) -> str | None:
        try:
            status = self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        return (
            f"exited with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"
        )

    def end(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        self._process.kill()
        self._process.wait()


def import_path() -> dict[str, str]:
    """What another process needs in its environment to find a user's `module:attr`."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}  # noqa: PTH100
