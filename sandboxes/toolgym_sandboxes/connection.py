"""The host's end of a sandboxed process's standard input and output, with deadlines and a size limit."""

import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolgym import InfrastructureError

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class OutputLimitError(InfrastructureError):
    pass


class Connection:
    """A socket to a process that exits when its input closes. So even SIGKILL leaves no process behind.

    Args:
        stream: A socket, or an object with its `settimeout`, `sendall`, `recv`, `shutdown` and `close`.
        clean_up: Called after closing. It waits for the process to exit, and removes what it left.
        unwrap: Strips the transport's framing from the output.
    """

    def __init__(
        self, stream: Any, clean_up: Callable[[], None], unwrap: Callable[[bytes], bytes] = bytes
    ) -> None:
        self.received = bytearray()
        self._stream = stream
        self._unwrap = unwrap
        self.close = weakref.finalize(self, _hang_up, stream, clean_up)
        _open.add(self)

    def send(self, data: bytes, deadline: float) -> None:
        self._stream.settimeout(max(deadline - time.monotonic(), 0.001))
        self._stream.sendall(data)

    def receive(self, deadline: float, max_bytes: int) -> None:
        """Add some output to `received`, or raise `OutputLimitError`, `TimeoutError` or `EOFError`."""
        if len(self.received) > max_bytes:
            raise OutputLimitError("the sandbox sent a reply that is over its limit")
        self._stream.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (data := self._stream.recv(2**16)):
            raise EOFError
        self.received += self._unwrap(data)

    def has_ended(self) -> bool:
        """Whether the other end has hung up. It does not wait."""
        self._stream.settimeout(0)
        try:
            while data := self._stream.recv(2**16):
                self.received += self._unwrap(data)
        except OSError as error:
            return not isinstance(error, BlockingIOError | TimeoutError | ssl.SSLWantReadError)
        return True

    def disown(self) -> None:
        """Drop a forked child's copy of the socket, which would keep the parent's sandbox alive."""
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
