"""Choosing a retriever, and sharing it between envs."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolgym import InfrastructureError, InputError, ToolgymError
from toolgym.errors import describe
from toolgym_tasks.search.bm25 import BM25
from toolgym_tasks.search.corpus import Corpus
from toolgym_tasks.search.dense import Dense
from toolgym_tasks.search.layouts import Passage
from toolgym_tasks.search.server import RetrievalServer

EMBEDDED = ("bm25", "dense")
Retriever = Callable[[str, int], Iterable[Passage | Mapping[str, Any] | str]]

_shared: "weakref.WeakValueDictionary[tuple[Any, ...], Retriever]" = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def shared_retriever(choice: str | Retriever, corpus: Corpus | None, encoder: str) -> Retriever:
    if callable(choice):
        return choice
    with _sharing:
        if (retriever := _shared.get((choice, corpus, encoder))) is None:
            retriever = _shared[choice, corpus, encoder] = _open(choice, corpus, encoder)
        return retriever


def _open(choice: str, corpus: Corpus | None, encoder: str) -> Retriever:
    if corpus is None:
        return RetrievalServer(choice)
    try:
        return BM25(corpus) if choice == "bm25" else Dense(corpus, encoder)
    except ToolgymError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InfrastructureError(
            f"the index in {corpus.home} is damaged ({describe(error, 100)}); delete it"
        ) from error


def require_retriever(choice: object) -> None:
    if not (callable(choice) or choice in EMBEDDED or str(choice).startswith(("http://", "https://"))):
        raise InputError(
            f"retriever must be bm25, dense, a server's http:// address or a function, not {choice!r}"
        )


def retrieve(retriever: Retriever, query: str, count: int) -> list[Passage]:
    """The model chose only the words, so a retriever that fails is not its fault."""
    try:
        return [_as_passage(each) for each in retriever(query, count)][:count]
    except InfrastructureError:
        raise
    except Exception as error:
        raise InfrastructureError(f"the retriever failed: {describe(error)}") from error


def _as_passage(found: Passage | Mapping[str, Any] | str) -> Passage:
    if isinstance(found, Mapping):
        return Passage(str(found.get("title") or ""), str(found["text"]))
    return Passage("", found) if isinstance(found, str) else Passage(*found)
