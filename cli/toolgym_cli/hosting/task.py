"""A hosted task: what clients may know of it, and the envs that its episodes borrow."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import cycle
from typing import Any, TypeVar, cast

from toolgym import ChatEnv, ChatVectorEnv, InfrastructureError, InputError, Verdict
from toolgym.chat.images import with_sound_content
from toolgym.concurrency import start_thread
from toolgym.data.load import share_rows
from toolgym.errors import BadRowError, describe
from toolgym.registry import open_task
from toolgym.verdict import run_group_verifier
from toolgym_tasks.remote.wire import ROWS_IN_A_PAGE, Group, Hosted, Page, Split, Traits
from toolgym_trainer.rollout.tasks import row_key

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FullError(InfrastructureError):
    pass


class HostedTask:
    """Envs are made as episodes need them, and are used again. Each is a vector env of one slot."""

    def __init__(self, task_id: str, kwargs: Mapping[str, Any], max_sessions: int, timeout: float) -> None:
        if "split" in kwargs:
            raise InputError("a host serves both splits, so give split to the client")
        self.id, self._kwargs = task_id, {"slot_timeout": timeout, **kwargs}
        share_rows(self._kwargs)
        self._max_sessions, self._timeout = max_sessions, timeout
        self.sessions = 0
        self._open: set[ChatVectorEnv] = set()
        self._idle: dict[Split, list[ChatVectorEnv]] = defaultdict(list)
        self._sources: dict[Split, ChatEnv] = {}  # never played, so that any thread may read their rows
        self._rows: dict[Split, Page] = {}
        self._in_order: dict[Split, Iterator[int]] = {}

    def open(self) -> None:
        first = self._make(None).task_env
        default = cast(Split, first.split)
        self._sources[default] = first
        if first.has_splits:
            other: Split = "test" if default == "train" else "train"
            self._sources[other] = self._make(other).task_env
            if self._sources[other].split != other:
                raise InputError(f"{self.id} cannot serve its {other} split: it must pass split= to ChatEnv")
        variants: dict[str, dict[int, int]] = defaultdict(dict)
        for split, env in self._sources.items():
            self._rows[split] = rows = _named_rows(env, variants)
            self._in_order[split] = cycle(row for row in range(len(rows.ids)) if row not in rows.faults)
        names = repr((self.id, [rows.ids for rows in self._rows.values()]))
        self.description = Hosted(
            fingerprint=hashlib.sha256(names.encode()).hexdigest()[:16],
            split=default,
            tasks={split: env.num_tasks for split, env in self._sources.items()},
            max_turns=first.max_turns,
            skip_bad_rows=first.skip_bad_rows,
            scores_groups=bool(first.group_verifier),
            traits=Traits.model_validate(first, from_attributes=True),
        )

    def close(self) -> None:
        with ExitStack() as closing:  # one env's failure must not leave the others open
            while self._open:
                closing.callback(self._open.pop().close)

    def served(self, split: Split | None) -> Split:
        """A task with no splits serves all its rows under either name."""
        return split if split in self._sources else self.description.split

    def require_same(self, fingerprint: str | None) -> None:
        if fingerprint not in (None, self.description.fingerprint):
            raise InputError("the host has other tasks than it had when the client first connected")

    def next_row(self, split: Split) -> int | None:
        """None for a generator."""
        return next(self._in_order[split], None)

    def page(self, split: Split, start: int) -> Page:
        rows, end = self._rows[self.served(split)], start + ROWS_IN_A_PAGE
        faults = {index: fault for index, fault in rows.faults.items() if start <= index < end}
        return Page(ids=rows.ids[start:end], faults=faults)

    async def borrow(self, split: Split) -> ChatVectorEnv:
        self._take_a_session()
        if self._idle[split]:
            return self._idle[split].pop()
        try:
            named = None if split == self.description.split else split
            return await self._in_time("a new env", lambda: self._make(named))
        except BaseException:
            self.sessions -= 1
            raise

    async def give_back(self, envs: ChatVectorEnv, split: Split, *, has_ended: bool, is_sound: bool) -> None:
        """An unfinished episode releases what it holds first. An env that failed is closed."""
        try:
            if not is_sound:
                self._open.discard(envs)
                start_thread(envs.close)  # it may hang, as its step did
                return
            if not has_ended:
                await self._in_time("the env", envs.task_env.abandon_episode)
            self._idle[split].append(envs)
        except Exception as error:  # noqa: BLE001  the episode is over, and this env gets no other
            logger.warning("An env failed to end its episode: %s", describe(error))
        finally:
            self.sessions -= 1

    async def score_group(self, group: Group) -> list[Verdict]:
        env = self._sources[self.served(group.split)]
        if not (verifier := env.group_verifier):
            raise InputError(f"{self.id} has no group verifier")
        if env.num_tasks is not None and group.index >= env.num_tasks:
            raise InputError(f"index {group.index} is past the last of {env.num_tasks} rows")
        self._take_a_session()
        try:
            return await self._in_time(
                "the group verifier",
                lambda: run_group_verifier(
                    verifier,
                    [[*map(with_sound_content, messages)] for messages in group.conversations],
                    env.task_at(group.index).copy(),
                ),
            )
        finally:
            self.sessions -= 1

    async def _in_time(self, what: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(start_thread(work)), self._timeout)
        except TimeoutError:
            raise InfrastructureError(f"{what} did not answer within {self._timeout:g} s") from None

    def _take_a_session(self) -> None:
        if self.sessions >= self._max_sessions:
            raise FullError(f"all {self._max_sessions} sessions are in use (--max-sessions)")
        self.sessions += 1

    def _make(self, split: Split | None) -> ChatVectorEnv:
        self._open.add(envs := open_task(self.id, 1, self._kwargs | ({"split": split} if split else {})))
        return envs


def _named_rows(env: ChatEnv, variants: dict[str, dict[int, int]]) -> Page:
    """Name each row by its question, and number those that share one.

    Training needs to know which rows are copies. A hash of the whole row would let a client guess its answer.
    """
    rows = Page(ids=[], faults={})
    for index in range(env.num_tasks or 0):
        try:
            task = env.task_at(index)
        except BadRowError as error:
            rows.ids.append("")
            rows.faults[index] = describe(error)
            continue
        asked = hashlib.sha256(ascii(task.get("question") or task.get("prompt")).encode()).hexdigest()[:16]
        rows.ids.append(f"{asked}-{variants[asked].setdefault(row_key(task, env), len(variants[asked]))}")
    return rows
