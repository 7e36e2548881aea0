"""Lends worker processes to callers on any thread. The first request starts the server that forks them."""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from toolgym import InfrastructureError

from .protocol import Reply

# Far more than there are cores, so that a quick answer does not queue behind slow ones.
MAX_WORKERS = 32
# How long a starting or starved worker is waited for. Running out of this is an error, never a score.
PATIENCE_SECONDS = 120.0

# Loads this folder as a package of its own: importing the packages above it would slow the first call.
_START_SERVER = """
import sys, types
sys.modules["math_verifier"] = package = types.ModuleType("math_verifier")
package.__path__ = [sys.argv[1]]
from math_verifier.server import main
main(int(sys.argv[2]))
"""
_SERVER_SETTINGS = {
    "PYTHONHASHSEED": "0",  # sympy takes the same steps in every run
    # Python's integers raise MemoryError where GMP's would abort, which would look like a crash.
    "SYMPY_GROUND_TYPES": "python",
    "MPMATH_NOGMPY": "1",
}


class WorkerPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.BoundedSemaphore(MAX_WORKERS)
        self._idle: list[socket.socket] = []
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def ask(self, answer: str | None, reference: str) -> Reply:
        """Return a worker's reply, which is never `CRASHED`: a second crash raises InfrastructureError."""
        if sys.platform == "win32":
            raise InfrastructureError("symbolic math answers need Linux or macOS; on Windows, use WSL")
        request = json.dumps([answer, reference]).encode() + b"\n"
        with self._slots:
            try:
                reply = self._exchange(self._idle_worker() or self._new_worker(), request)
                if reply is Reply.CRASHED:
                    reply = self._exchange(self._new_worker(), request)
            except OSError as error:
                raise InfrastructureError(f"the math worker did not answer: {error}") from error
        if reply is Reply.CRASHED:
            raise InfrastructureError("the math worker died or could not start; see standard error")
        return reply

    def close(self) -> None:
        """End the server and its workers. The next request starts new ones."""
        with self._lock:
            self._stop_server()

    def forget_parent(self) -> None:
        """In a forked child, let go of the parent's workers and of locks that its threads may hold."""
        self._lock = threading.Lock()
        self._slots = threading.BoundedSemaphore(MAX_WORKERS)
        self._hang_up()
        if self._server:
            self._server[0].returncode = 0  # not this process's child, so there is nothing to wait for
        self._server = None

    def _exchange(self, worker: socket.socket, request: bytes) -> Reply:
        reply = Reply.CRASHED
        try:
            worker.sendall(request)
            reply = Reply(worker.recv(1) or Reply.CRASHED)
        except ConnectionError:
            pass
        finally:
            # An interrupted exchange also ends here, so its late reply cannot reach another caller.
            if reply in (Reply.CRASHED, Reply.CUT_OFF):
                worker.close()
            else:
                with self._lock:
                    self._idle.append(worker)
        return reply

    def _idle_worker(self) -> socket.socket | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _new_worker(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE_SECONDS)
        with theirs, self._lock:
            if self._server is None or self._server[0].poll() is not None:
                self._stop_server()
                self._server = _start_server()
            socket.send_fds(self._server[1], [b"w"], [theirs.fileno()])
        return ours

    def _hang_up(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._server:
            self._server[1].close()

    def _stop_server(self) -> None:
        if self._server:
            process, control = self._server
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            process.wait()
        self._hang_up()
        self._server = None


def _start_server() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START_SERVER, str(Path(__file__).parent), str(os.getpid())],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **_SERVER_SETTINGS},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    return process, ours


POOL = WorkerPool()
atexit.register(POOL.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=POOL.forget_parent)
