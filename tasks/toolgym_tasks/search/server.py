"""The client for Search-R1's retrieval server."""

import json
import time
from typing import Any

import httpx

from toolgym import InfrastructureError, InputError
from toolgym.errors import describe
from toolgym_tasks.search.layouts import Passage, from_contents

TIMEOUT = 30.0
DELAYS = (0.5, 2.0)
MAX_REPLY_BYTES = 2**25


class RetrievalServer:
    def __init__(self, address: str) -> None:
        try:
            url = httpx.URL(address)
        except httpx.InvalidURL as error:
            raise InputError(f"{address!r} is not a URL: {error}") from error
        self._url = url.copy_with(path="/retrieve") if url.path == "/" else url
        self._name = str(self._url.copy_with(userinfo=b"", query=None))
        self._http = httpx.Client(timeout=TIMEOUT, limits=httpx.Limits(max_connections=None))

    def __call__(self, query: str, count: int) -> list[Passage]:
        # Search-R1's server reads `queries`, and SkyRL's copy of it `query`. Each ignores the other.
        request = {"queries": [query], "query": query, "topk": count, "return_scores": True}
        for delay in (*DELAYS, None):
            try:
                (hits,) = self._post(request)["result"]
                return [_passage(hit.get("document", hit)) for hit in hits[:count]]
            except httpx.HTTPStatusError as error:
                fault = f"HTTP {error.response.status_code}"
            except httpx.HTTPError as error:
                fault = describe(error)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                fault = f"a reply that is not Search-R1's ({describe(error, 100)})"
            if delay:
                time.sleep(delay)
        raise InfrastructureError(f"{self._name} failed {len(DELAYS) + 1} times, last with {fault}")

    def _post(self, request: dict[str, Any]) -> Any:
        deadline, body = time.monotonic() + TIMEOUT, bytearray()
        with self._http.stream("POST", self._url, json=request) as response:
            for chunk in response.raise_for_status().iter_bytes():
                body += chunk
                if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
                    raise httpx.ReadError("the reply is too long or too slow")
        return json.loads(body)


def _passage(document: dict[str, Any]) -> Passage:
    title = str(document.get("title") or "")
    return (
        Passage(title, str(document["text"]))
        if document.get("text")
        else from_contents(document["contents"], title)
    )
