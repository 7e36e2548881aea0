"""Faults of the tasks themselves: leaks, repeats and overlap."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from toolgym.chat.images import ImageError
from toolgym.chat.messages import Message, content_text, image_mark
from toolgym.checks.audit.probes import answers_of
from toolgym.checks.audit.report import Case, Finding
from toolgym.data.task import Task
from toolgym.env import ChatEnv

MAX_ROWS = 100_000
_GENERATED = 300
_GENERATING_SECONDS = 10.0  # for each split
_MOST = 0.8
_FEWEST_FOR_A_PATTERN = 4
_FEWEST_FOR_SKEW = 10
_TOKEN = re.compile(r"\w+|[^\w\s]")
_LABEL = re.compile(
    r"(?:(?:task|row|question)_)?(?:id|idx|index|uid|uuid)|split|source|question|prompt", re.I
)
_LONGEST_CUE = 3
_MOST_RENDERED = 2000
_MARK = re.compile(
    r"[:=(\[{#>|] ?[\"']?$|[(\[{]"
    r"|\b(?:answer|hint|gold|solution|correct|result|expected|key|label|target|secret)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Opening:
    """An episode's prompt and `info` dicts, and its reference answer."""

    index: int
    prompt: str
    infos: list[dict[str, Any]]
    answer: str


def leaks(openings: Sequence[Opening]) -> Iterator[Finding]:
    """A leak must hold for most tasks, and for different answers, or it may be chance."""
    for kind, sources in (("leak_in_info", _in_info), ("leak_in_prompt", _cues)):
        hits = defaultdict(list)
        for opening in openings:
            for source in set(sources(opening)):
                hits[source].append(opening)
        fewest = (
            min(len(openings), _FEWEST_FOR_A_PATTERN) if kind == "leak_in_info" else _FEWEST_FOR_A_PATTERN
        )
        for source, found in sorted(hits.items(), key=lambda hit: (-len(hit[1]), -len(hit[0]), hit[0])):
            varies = len({each.answer for each in found}) > 1 or len(openings) == 1
            if len(found) >= max(_MOST * len(openings), fewest) and varies:
                yield Finding.of(
                    kind, [Case(each.index, each.answer, f"is {source}") for each in found], len(openings)
                )
                break


def _in_info(opening: Opening) -> Iterator[str]:
    whole = re.compile(rf"(?<![\w.]){re.escape(opening.answer)}(?!\w)")
    for info in opening.infos:
        own = {
            key: value
            for key, value in info.items()
            if key not in ("index", "tools", "tool_calls", "tool_errors")
        }
        for path, text in _leaves(own, "info"):
            # A copy of the prompt tells nothing new.
            if text == opening.answer or (whole.search(text) and text not in opening.prompt):
                yield f"in {path}"


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for place, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{place}]")
    else:
        yield path, str(value)


def _cues(opening: Opening) -> Iterator[str]:
    """Yield rules that find the answer in the prompt, such as "after the last 'hint :'"."""
    prompt, answer = (_TOKEN.findall(text) for text in (opening.prompt, opening.answer))
    text = f" ⟨start⟩ {' '.join(prompt)} ⟨end⟩ "
    for place in list(re.finditer(f"(?= {re.escape(' '.join(answer))} )", text))[:20] if answer else ():
        start, end = place.start(), place.start() + len(" ".join(answer)) + 1
        before, after = text[:start].split()[-_LONGEST_CUE:], text[end:].split()[:_LONGEST_CUE]
        # A passage that is made from a template also has its answer beside fixed words, but in plain prose.
        is_tacked_on = "?" in text[:start] and "⟨end⟩" in after
        if not (is_tacked_on or _MARK.search(" ".join(before))):
            continue
        for size in range(1, _LONGEST_CUE + 1):
            for side, words in (("after", " ".join(before[-size:])), ("before", " ".join(after[:size]))):
                at = start - len(words) - 1 if side == "after" else end
                for which, found in (("first", text.find(f" {words} ")), ("last", text.rfind(f" {words} "))):
                    if found == at:
                        yield f"{side} the {which} {words!r} in the prompt"


def row_faults(train: ChatEnv, test: ChatEnv | None, is_interactive: bool) -> Iterator[Finding]:
    """In an interactive task, rows with one prompt may differ in what the tools or the replies reveal."""
    rows, test_rows = _rows(train), _rows(test) if test else {}
    sources = (train, rows), (test, test_rows)
    identities = _identities([(env, *row) for env, own in sources if env for row in own.items()])
    tasks = [*rows.values(), *test_rows.values()]
    counts = Counter(identities)
    unseen = [_unseen(task) if counts[key] > 1 else "" for task, key in zip(tasks, identities, strict=True)]
    settings = [identity + own * is_interactive for identity, own in zip(identities, unseen, strict=True)]
    whole = [
        setting + (repr(answers_of(task)[:1]).casefold() if answers_of(task) else own)
        for setting, own, task in zip(settings, unseen, tasks, strict=True)
    ]
    if train.num_tasks is not None:
        yield from _repeats(rows, settings)
    answers = Counter(answer for task in rows.values() for answer in answers_of(task)[:1])
    for answer, count in answers.most_common(1):
        if len(rows) >= _FEWEST_FOR_SKEW and count > _MOST * len(rows):
            cases = [
                Case(index, answer, "is the answer to most tasks")
                for index, task in rows.items()
                if answers_of(task)[:1] == [answer]
            ]
            yield Finding.of("constant", cases, len(rows))
    splits = [str(task.get("split", "train")).lower() for task in rows.values()]
    splits += ["test"] * len(test_rows)
    training = {identity for identity, split in zip(whole, splits, strict=True) if split == "train"}
    held_out = [
        (at, *row) for at, row in enumerate([*rows.items(), *test_rows.items()]) if splits[at] != "train"
    ]
    if shared := [
        Case(index, _shown(task), "is in both splits")
        for at, index, task in held_out
        if whole[at] in training
    ]:
        yield Finding.of("split_overlap", shared, len(held_out))


def _identities(rows: list[tuple[ChatEnv, int, Task]]) -> list[str]:
    """Return a key per row. Rows with the same question are also compared by their rendered prompts."""
    identities = [_asked(task) + env.images_key(task) for env, _, task in rows]
    counts = Counter(identities)
    alike = [place for place, identity in enumerate(identities) if counts[identity] > 1]
    for number, place in enumerate(alike):
        env, index, _ = rows[place]
        opening = (_opening(env, index) if number < _MOST_RENDERED else None) or place
        identities[place] += " ".join(str(opening).casefold().split())
    return identities


def _opening(env: ChatEnv, index: int) -> list[Message] | None:
    """Each image becomes its mark. A row whose image cannot be read has no opening."""
    with suppress(ImageError):
        messages = env.reset(seed=0, options={"index": index})[0]
        return [message | {"content": content_text(message, image_mark)} for message in messages]
    return None


def _repeats(rows: dict[int, Task], identities: list[str]) -> Iterator[Finding]:
    first: dict[tuple[str, str], int] = {}
    cases = []
    for (index, task), identity in zip(rows.items(), identities, strict=False):
        if (earlier := first.setdefault((identity, str(task.get("split"))), index)) != index:
            conflict = ", with another answer" * (answers_of(task) != answers_of(rows[earlier]))
            cases.append(Case(index, _shown(task), f"repeats task {earlier}{conflict}"))
    if cases:
        yield Finding.of("duplicate_rows", cases, len(rows))


def _rows(env: ChatEnv) -> dict[int, Task]:
    if env.num_tasks is not None:
        return {
            index: env.task_at(index) for index in env.usable_indices(range(min(env.num_tasks, MAX_ROWS)))
        }
    until = time.monotonic() + _GENERATING_SECONDS
    return dict(enumerate(takewhile(lambda _: time.monotonic() < until, map(env.task_at, range(_GENERATED)))))


def _unseen(task: Task) -> str:
    """The fields that may set a row apart beyond its prompt and its answer."""
    fields = (
        name for name in task if not _LABEL.fullmatch(name) and not (name == "answer" and answers_of(task))
    )
    return repr(sorted((name, repr(task[name])) for name in fields))


def _shown(task: Task) -> str:
    return str(task.get("question") or task.get("prompt") or dict(task))


def _asked(task: Task) -> str:
    """The same words about another database or passage are another question."""
    about = [
        task.get(name) for name in ("prompt", "context", "db_id", "database", "schema", "choices", "options")
    ]
    return " ".join(f"{_shown(task)} {about}".casefold().split())
