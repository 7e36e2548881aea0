"""The stand-in for a task that `toolgym host` serves."""

from dataclasses import dataclass, field
from typing import Any, cast

from toolgym import InfrastructureError, InputError, Task, Turn, Verdict
from toolgym.chat.messages import Message
from toolgym.data.sources import Rows
from toolgym.data.task import BadRow, MissingFieldError
from toolgym.env import Outcome
from toolgym.errors import BadRowError
from toolgym.interface import Info
from toolgym_tasks.remote.base import Contact, RemoteEnv
from toolgym_tasks.remote.server import RefusedError, Server
from toolgym_tasks.remote.session import FrameError, Session
from toolgym_tasks.remote.wire import ERROR_KINDS, Hosted, Observation, Page, Split


@dataclass(frozen=True)
class RowName:
    """All that a client knows of a row. Training compares rows by `repr`, so copies must look alike."""

    id: str
    index: int = field(repr=False)


@dataclass(frozen=True)
class Listing:
    hosted: Hosted
    rows: dict[Split, Rows]


def read_listing(server: Server, hosted: Hosted) -> Listing:
    rows = {}
    for split, count in hosted.tasks.items():
        tasks: list[Task] = []
        while len(tasks) < (count or 0):
            page = server.fetch(Page, f"/rows?split={split}&start={len(tasks)}")
            if not page.ids:
                raise InfrastructureError(f"{server.url} lists {len(tasks)} of its {count} rows")
            for index, name in enumerate(page.ids, len(tasks)):
                origin, fault = f"{server.url}, task {index}", page.faults.get(index)
                tasks.append(BadRow(fault, origin) if fault else Task({"row": RowName(name, index)}, origin))
        if tasks:
            rows[split] = Rows(tasks, server.url, has_splits=len(hosted.tasks) > 1)
    return Listing(hosted, rows)


class HostedEnv(RemoteEnv):
    """Each reply goes to the server as it is. One connection serves episode after episode."""

    def __init__(self, known: Contact, *, split: str | None = None, **kwargs: Any) -> None:
        listing: Listing = known.description
        hosted = listing.hosted
        if kwargs.setdefault("max_turns", hosted.max_turns) > hosted.max_turns:
            raise InputError(
                f"{known.server.url} allows {hosted.max_turns} turns; give max_turns to the host"
            )
        kwargs.setdefault("skip_bad_rows", hosted.skip_bad_rows)
        self._split = split if split in hosted.tasks else hosted.split
        self._fingerprint = hosted.fingerprint
        self._session = Session(known.server)
        self._reset: dict[str, Any] = {}
        self._info = Info()
        self._is_over = True
        super().__init__(
            known,
            listing.rows.get(self._split, _generated_elsewhere),
            split=split or hosted.split,
            group_verifier=self._score_group if hosted.scores_groups else None,
            **kwargs,
        )
        vars(self).update(hosted.traits)
        self.shows_images &= self._images

    def task_at(self, index: int) -> Task:
        if self.num_tasks is not None:
            return super().task_at(index)
        return Task(
            {"row": RowName(f"{self._split}/{index}", int(index))}, f"{self._server.url}, task {index}"
        )

    def begin(self, task: Task) -> list[Message]:
        chosen = {"index": task["row"].index, "split": self._split, "seed": self._seed}
        try:
            result = self._session.reset(self._reset | chosen | {"fingerprint": self._fingerprint})
        except FrameError as error:
            typed = _typed(error)
            raise (RefusedError(str(typed)) if type(typed) is InputError else typed) from None
        self._is_over = False
        opening = self._server.read(Observation, result.observation)
        self._info = cast(Info, opening.info)
        return opening.messages

    def end(self) -> None:
        if not self._is_over:  # so that the server releases the episode
            self._is_over = True
            self._session.close()

    def solution(self) -> str:
        raise MissingFieldError("a hosted task's solutions stay on its server")

    def _audit_note(self) -> str:
        return "Solutions stay on the host, so audit the task itself there"

    def interrupt(self) -> None:
        self._session.interrupt()

    def close(self) -> None:
        super().close()
        self._session.close()

    def _pick_index(self, seed: int | None, options: dict[str, Any]) -> int:
        self._reset = {key: options[key] for key in options if key == "max_seconds" and self.runs_a_program}
        return super()._pick_index(seed, {key: options[key] for key in options.keys() - self._reset})

    def _opening_info(self) -> Info:
        return self._info

    def _outcome_of(self, reply: Message) -> Outcome:
        tokens = self._token_record[-1]
        try:
            result = self._session.step(reply if tokens is None else reply | {"tokens": tokens})
        except FrameError as error:
            raise _typed(error) from None
        seen = self._server.read(Observation, result.observation)
        if result.reward is None:
            raise InfrastructureError(f"{self._server.url} gave no reward for a step")
        self._is_over = result.done
        turn = Turn("", result.reward, result.done and not seen.truncated, reason=seen.info.get("reason", ""))
        return Outcome(turn, seen.messages, cast(Info, seen.info), seen.truncated)

    def _score_group(self, conversations: list[list[Message]], task: Task) -> list[Verdict]:
        server = self._server
        group = {"split": self._split, "index": task["row"].index, "conversations": conversations}
        path = f"/score_group?fingerprint={self._fingerprint}"
        return server.when_available(lambda: server.fetch(list[Verdict], path, group))


def _typed(error: FrameError) -> Exception:
    kind = ERROR_KINDS.get(str(error.data.get("kind")), InfrastructureError)
    return kind(error.data.get("message") if kind is BadRowError else str(error))


def _generated_elsewhere(rng: object, split: str) -> dict[str, Any]:
    """Tells `ChatEnv` that the tasks have no end. `task_at` names each."""
    return {}
