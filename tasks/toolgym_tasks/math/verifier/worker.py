"""A worker: answers requests one at a time, under limits on processor time and memory."""

import json
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from .answers import expressions
from .comparison import answers_match
from .expression import TooLarge, Unreadable, parse_expression
from .protocol import CPU_SECONDS, MEMORY_BYTES, Reply
from .reading import read
from .symbolic import SymbolicAlgebra

OUT_OF_MEMORY_STATUS = 3
_MEMORY_CHECK_SECONDS = 0.02


def serve(connection: socket.socket) -> None:
    """Answer until the caller hangs up."""
    # The default action of SIGPROF ends the process, even in the middle of one long multiplication.
    # Its timer counts processor time, so a worker that is kept waiting is not cut off.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _limit_memory()
    for line in connection.makefile("rb"):
        answer, reference = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        reply = judge(answer, reference)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(reply.value)
        if _peak_memory() > MEMORY_BYTES / 2:
            return  # so that what earlier requests left behind is not charged to a later one


def judge(answer: str | None, reference: str) -> Reply:
    """Compare two tidied texts. With no answer, only see that the reference can be evaluated."""
    try:
        if answer is not None:
            return Reply.YES if answers_match(answer, reference, SymbolicAlgebra()) else Reply.NO
        for expression in expressions(read(reference)):
            with suppress(Unreadable):  # it can still be compared as text
                parse_expression(expression)
    except (TooLarge, OverflowError, RecursionError):
        return Reply.TOO_COSTLY
    except MemoryError:
        os._exit(OUT_OF_MEMORY_STATUS)
    except (ImportError, OSError):
        raise
    except Exception:  # noqa: BLE001 - sympy meets nonsense with any error, and nonsense must not void an episode
        return Reply.NO
    return Reply.YES


def _limit_memory() -> None:
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # macOS refuses or ignores that limit, so the worker also watches its own peak.
    signal.signal(signal.SIGVTALRM, _exit_if_over_memory)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MEMORY_CHECK_SECONDS, _MEMORY_CHECK_SECONDS)


def _exit_if_over_memory(*_: object) -> None:
    if _peak_memory() > MEMORY_BYTES:
        os._exit(OUT_OF_MEMORY_STATUS)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
