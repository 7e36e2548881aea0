"""One model's calls, in the order of their `seq_id`."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from toolgym.errors import InputError
from toolgym_tinker.server import limits

logger = logging.getLogger(__name__)


class Turns:
    """A call that fails in the client uses up its number and never comes, so a gap is passed over in time."""

    def __init__(self) -> None:
        self._next = 1
        self._waiting: dict[int, asyncio.Event] = {}
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def take(self, number: int) -> AsyncIterator[None]:
        if number < self._next:
            raise InputError(f"the turn of call {number} has passed, so it was not run now")
        ready = self._waiting[number] = asyncio.Event()
        self._advance()
        try:
            await ready.wait()
            yield
        finally:
            del self._waiting[number]
            self._next += number == self._next
            self._advance()

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._next in self._waiting:
            self._waiting[self._next].set()
        elif self._waiting:
            self._timer = asyncio.get_running_loop().call_later(limits.GAP_SECONDS, self._pass_over)

    def _pass_over(self) -> None:
        logger.warning("A client's call %d never came, so its later ones go on without it.", self._next)
        self._next = min(self._waiting)
        self._advance()
