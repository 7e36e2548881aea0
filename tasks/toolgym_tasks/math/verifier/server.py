"""The process that imports sympy once and forks workers, so that a new worker costs milliseconds.

Its standard input is a Unix socket. Each file descriptor that arrives there is a connection to serve.
"""

import gc
import os
import select
import signal
import socket
import traceback
from contextlib import suppress

from .protocol import Reply
from .worker import OUT_OF_MEMORY_STATUS, judge, serve

_PARENT_CHECK_SECONDS = 0.5


def main(parent: int) -> None:
    """Fork workers for the process `parent`, and end them all when it ends."""
    # The parser builds tables, and sympy imports modules, on first use. Workers inherit both.
    judge(r"\frac{(x+1)^{2}}{2}-\sin^2 x", r"\frac{x^2+2x-1}{2}+\cos^2 x")
    gc.freeze()
    control = socket.socket(fileno=0)
    child_died, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    connections: dict[int, socket.socket] = {}
    try:
        # End of input usually tells of the parent's death, but a fork of it may hold the socket open.
        while os.getppid() == parent:
            ready, _, _ = select.select([control, child_died], [], [], _PARENT_CHECK_SECONDS)
            if child_died in ready:
                child_died.recv(4096)
                _report_deaths(connections)
            if control in ready:
                _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
                if not descriptors:
                    break
                connection = socket.socket(fileno=descriptors[0])
                inherited = [control, child_died, wakeup, *connections.values()]
                connections[_fork_worker(connection, inherited)] = connection
    finally:
        signal.set_wakeup_fd(-1)
        for worker in connections:
            os.kill(worker, signal.SIGKILL)


def _fork_worker(connection: socket.socket, inherited: list[socket.socket]) -> int:
    if worker := os.fork():
        return worker
    try:
        signal.set_wakeup_fd(-1)
        for other in inherited:
            other.close()
        connection.setblocking(True)
        with suppress(ConnectionError):
            serve(connection)
    except Exception:  # noqa: BLE001 - shown here, and raised in the caller as a crash
        traceback.print_exc()
    finally:
        os._exit(0)


def _report_deaths(connections: dict[int, socket.socket]) -> None:
    """Only a worker's parent can tell a limit that was reached from a kill that came from outside."""
    while connections:
        worker, status = os.waitpid(-1, os.WNOHANG)
        if not worker:
            return
        hit_limit = os.waitstatus_to_exitcode(status) in (-signal.SIGPROF, OUT_OF_MEMORY_STATUS)
        with connections.pop(worker) as connection, suppress(OSError):
            connection.sendall((Reply.CUT_OFF if hit_limit else Reply.CRASHED).value)
