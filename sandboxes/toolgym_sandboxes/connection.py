"""The host's end of a confined process's standard input and output."""

import os
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",  # the same code gets the same verdict
    "PYTHONDONTWRITEBYTECODE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """The confined process ends when its input does. So it ends with this process, even on SIGKILL.

    `clean_up` waits for that end, and `unwrap` takes the output from a transport's frames.
    """

    def __init__(
        self, stream: Any, clean_up: Callable[[], None], unwrap: Callable[[bytes], bytes] = bytes
    ) -> None:
        self._stream = stream
        self._unwrap = unwrap
        self.close = weakref.finalize(self, _hang_up, stream, clean_up)
        _open.add(self)

    def send(self, data: bytes, deadline: float) -> None:
        self._stream.settimeout(max(deadline - time.monotonic(), 0.001))
        self._stream.sendall(data)

    def receive(self, deadline: float) -> bytes:
        """Return some output. Raise `EOFError` at its end, and `TimeoutError` at the deadline."""
        while True:
            self._stream.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (data := self._stream.recv(2**16)):
                raise EOFError
            if data := self._unwrap(data):
                return data

    def disown(self) -> None:
        """In a forked child, let go without ending the parent's sandbox or keeping it alive."""
        if self.close.detach() and isinstance(self._stream, socket.socket):
            os.close(self._stream.detach())


def _hang_up(stream: Any, clean_up: Callable[[], None]) -> None:
    with suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)
    stream.close()
    clean_up()


def _disown_all() -> None:
    for connection in list(_open):
        connection.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
