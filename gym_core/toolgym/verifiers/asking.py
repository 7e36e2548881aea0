"""Asking a model for scores: validated, tried a bounded number of times, and remembered."""

import asyncio
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import cachetools

from toolgym.chat.calls import DECODER
from toolgym.chat.messages import Message, split_reasoning
from toolgym.errors import InfrastructureError, InputError, require_count

FORMAT = 1
_REMEMBERED = 10_000
_RETRY_TEMPERATURE = 0.7  # a greedy model would repeat its unusable reply
_OBJECT_START = re.compile(r'\{\s*"')
_MAX_REPLY_CHARACTERS = 100_000

Scores = tuple[list[float], str]


class Asker:
    """Envs share one, and with it its memory and its bound on requests. It runs on the background loop."""

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        retries: int = 2,
        timeout: float = 120.0,
        concurrency: int = 32,
        cache: str | os.PathLike[str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings = {name: value for name, value in locals().items() if name != "self"}
        from toolgym.chat.client import ChatClient

        self._retries = require_count("retries", retries, minimum=0)
        self._client = ChatClient(base_url, api_key=api_key, timeout=timeout, retries=retries)
        self._body = {"model": model, "temperature": 0.0, "max_tokens": 1024, **(extra_body or {})}
        self._folder = None if cache is None else Path(cache).expanduser() / f"judgements-{FORMAT}"
        self._turns = asyncio.Semaphore(require_count("concurrency", concurrency))
        self._asked = cachetools.LRUCache[str, asyncio.Task[Scores]](_REMEMBERED)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self._settings

    def __setstate__(self, settings: dict[str, Any]) -> None:
        Asker.__init__(self, **settings)

    async def scores(self, messages: list[Message], count: int | None) -> Scores:
        """Return the `count` scores that the reply lists, or with None its one score; and its reason."""
        request = {name: value for name, value in self._body.items() if value is not None} | {
            "messages": messages
        }
        key = hashlib.sha256(json.dumps([self._settings["base_url"], request]).encode()).hexdigest()
        task = self._asked.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._asked[key] = asyncio.create_task(self._recall_or_ask(key, request, count))
        return await asyncio.shield(task)

    async def _recall_or_ask(self, key: str, request: dict[str, Any], count: int | None) -> Scores:
        path = self._folder and self._folder / f"{key}.txt"
        with suppress(OSError, ValueError):
            if path:
                return read_scores(path.read_text("utf-8"), count)
        for attempt in range(self._retries + 1):
            varied = {"temperature": _RETRY_TEMPERATURE} if attempt and "temperature" in request else {}
            async with self._turns:
                completion = await self._client.complete(request | varied)
            reply = completion.message["content"]
            try:
                if completion.cut_off:  # its last object might be one that it was only quoting
                    raise ValueError("it was cut off; raise max_tokens in extra_body")
                scores = read_scores(reply, count)
            except ValueError as error:
                fault = f"{error} ({reply[-80:]!r})"
                continue
            if path:
                _save(path, reply)
            return scores
        raise InfrastructureError(f"the judge gave no usable reply in {self._retries + 1} tries: {fault}")


def read_scores(reply: str, count: int | None) -> Scores:
    """Read the reply's last JSON object. Earlier ones may be quotations of what is being judged."""
    text, found, end = split_reasoning(reply)[1][-_MAX_REPLY_CHARACTERS:], None, 0
    for start in _OBJECT_START.finditer(text):
        if start.start() >= end:
            found = None
            with suppress(ValueError, RecursionError):
                found, end = DECODER.raw_decode(text, start.start())
    if not found:
        raise ValueError("it does not end with a JSON object")
    scores = [found.get("score")] if count is None else found.get("scores")
    if not isinstance(scores, list) or len(scores) != (count or 1):
        raise ValueError(f"it does not list {count} scores")
    if not all(type(each) in (int, float) and 0 <= each <= 1 for each in scores):
        raise ValueError("a score is not a number from 0 to 1")
    return [*map(float, scores)], str(found.get("reason", ""))[:500]


def _save(path: Path, reply: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            file.write(reply)
        Path(file.name).replace(path)
    except OSError as error:
        raise InputError(f"cannot keep the judge's replies in {path.parent}: {error}") from error
