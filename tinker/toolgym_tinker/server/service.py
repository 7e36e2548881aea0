"""The state that all routes share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import cachetools
from fastapi import Depends, Request

from toolgym.errors import InputError
from toolgym_agent.serving.http import NotFoundError
from toolgym_tinker.server import limits
from toolgym_tinker.server.exports import Links
from toolgym_tinker.server.futures import Futures
from toolgym_tinker.server.pool import BASE, Pool, Saved
from toolgym_tinker.server.prompts import Prompts
from toolgym_tinker.server.sessions import Sessions
from toolgym_tinker.server.store import Address, Store
from toolgym_trainer import Backend
from toolgym_trainer.modeling.pretrained import Pretrained
from toolgym_trainer.system import files


@dataclass(kw_only=True)
class Options:
    """The arguments of `toolgym serve`, which explains them. `name` is what clients call the base model."""

    model: str
    name: str
    host: str
    port: int
    state: Path | None
    key: str | None = field(repr=False)
    max_clients: int
    max_rank: int
    stand_in: bool


@dataclass(kw_only=True)
class Service(Options):
    """`opening` counts the training clients that are still loading."""

    pretrained: Pretrained
    prompts: Prompts
    backend: Backend
    store: Store
    opening: int = 0

    def __post_init__(self) -> None:
        self.futures = Futures()
        self.sessions = Sessions(self.store, self.futures)
        self.pool = Pool(self.backend)
        self.links = Links()
        self.uploads: cachetools.TTLCache[str, Saved] = cachetools.TTLCache(limits.LINKS, limits.LINK_SECONDS)

    @property
    def is_full(self) -> bool:
        clients = sum(len(session.runs) for session in self.sessions.live.values())
        return self.opening + clients >= self.max_clients

    async def tidy(self) -> None:
        await self.sessions.end_silent(limits.SESSION_SECONDS)
        self.store.delete_expired()
        for _, abandoned in self.uploads.expire():
            if abandoned.folder:
                files.remove(abandoned.folder)

    def require_base(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise NotFoundError(f"this server has the model {self.name}, and not {str(name)[:200]}")

    def require_rank(self, rank: int) -> int:
        if not 0 < rank <= self.max_rank:
            raise InputError(
                f"the rank must lie between 1 and this server's --max-rank, {self.max_rank}, not {rank}"
            )
        return rank

    def saved_at(self, path: str | None) -> Saved:
        if path is None:
            return BASE
        folder = self.store.folder(address := Address.of(path))
        if any(folder.glob("*.age")):
            raise InputError(f"{path} is encrypted, so it can only be downloaded")
        self.require_rank((lora := self.store.lora(address.run)).rank)
        return Saved(lora, folder)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _service(request: Request) -> Service:
    return service_of(request)  # FastAPI would run a plain function in a thread


TheService = Annotated[Service, Depends(_service)]
