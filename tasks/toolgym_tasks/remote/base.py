"""What the envs of all protocols share."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolgym import ChatEnv, InfrastructureError, InputError
from toolgym.chat.messages import Action, Message
from toolgym_tasks.remote.server import RefusedError, Server


@dataclass
class Contact:
    """A server, and what it said of its task when it was first asked."""

    server: Server
    description: Any


# While an env is open, other slots need not ask again, and can be made anew while the server restarts.
_contacts: weakref.WeakValueDictionary[tuple[Server, object], Contact] = weakref.WeakValueDictionary()


def contact(server: Server, ask: Callable[[Server], Any]) -> Contact:
    if (known := _contacts.get((server, ask))) is None:
        try:
            known = _contacts[server, ask] = Contact(server, ask(server))
        except RefusedError as error:
            raise InputError(str(error)) from None
    return known


class RemoteEnv(ChatEnv):
    """An env whose episodes run on a server."""

    def __init__(self, known: Contact, data: Any, **kwargs: Any) -> None:
        self._contact: Contact | None = known
        self._server = known.server
        self._has_failed = False
        self._seed = 0
        super().__init__(data, **kwargs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        self._has_failed = False
        try:
            return super().reset(seed=seed, options=options)
        except Exception as error:
            self._has_failed = isinstance(error, InfrastructureError) and not isinstance(error, RefusedError)
            self.abandon_episode()
            if isinstance(error, RefusedError):  # an `InputError` in `begin` would count as a bad row
                raise InputError(str(error)) from None
            raise

    def step(self, action: Action) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        try:
            return super().step(action)
        except InfrastructureError:
            self._has_failed = True
            raise

    def close(self) -> None:
        super().close()
        if not self._has_failed:  # the env that replaces a failed one must expect the same tasks
            self._contact = None

    def _pick_index(self, seed: int | None, options: dict[str, Any]) -> int:
        index = super()._pick_index(seed, options)
        self._seed = int(self.np_random.integers(2**31) if seed is None else seed)
        return index

    def _needs_verifier(self) -> bool:
        return False
