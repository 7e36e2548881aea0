import asyncio
import signal
import threading

import pytest

from toolgym_trainer.run.signals import Stop, StoppedError


def test_a_signal_that_does_not_wake_the_loop_still_stops_the_work():
    """The system may give it to any thread, or to the main one just before that sleeps."""
    stop = Stop()
    other = threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM))

    async def work():
        other.start()
        await asyncio.sleep(30)

    with stop.listening(), pytest.raises(StoppedError):
        asyncio.run(stop.unless_stopped(work()))
    assert stop.as_exit().code == 143
