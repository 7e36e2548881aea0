"""Addresses that work without a key, for a while."""

import secrets
import time
from pathlib import Path
from typing import Literal

import cachetools

from toolgym_tinker.server import limits

Use = Literal["download", "upload"]


class Links:
    def __init__(self) -> None:
        self._files: cachetools.TTLCache[tuple[Use, str], Path] = cachetools.TTLCache(
            limits.LINKS, limits.LINK_SECONDS
        )

    @property
    def expiry(self) -> float:
        """When a link that is made now ends."""
        return time.time() + limits.LINK_SECONDS

    def make(self, use: Use, file: Path) -> str:
        self._files[use, token := secrets.token_urlsafe(32)] = file
        return token

    def follow(self, use: Use, token: str) -> Path:
        file = self._files.get((use, token))
        if file is None or not file.parent.is_dir():
            raise limits.NotFoundError("this link has expired")
        return file
