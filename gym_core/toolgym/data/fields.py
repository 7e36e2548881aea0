"""Naming a row's fields as tasks expect: by the user's mapping, or from SkyRL's and verl's layout."""

import functools
from collections.abc import Mapping
from typing import Any

from toolgym.chat.messages import Message, is_message
from toolgym.data.load import Table, load_rows
from toolgym.data.sources import OnDemand, Rows
from toolgym.data.task import BadRow, Task, unless_bad, unpacked
from toolgym.errors import InputError

Columns = Mapping[str, str]


def load_fields(data: Table, columns: Columns | None, split: str = "train") -> Rows:
    """Load rows, with each field in `columns` taken from the column, or dotted path, that it names."""
    pairs = column_pairs(columns)
    return load_rows(data, split, (column for _, column in pairs)).derive(with_fields, pairs)


def column_pairs(columns: Columns | None) -> tuple[tuple[str, str], ...]:
    columns = {} if columns is None else columns
    if isinstance(columns, Mapping) and all(isinstance(name, str) for name in (*columns, *columns.values())):
        return tuple(columns.items())
    raise InputError(f"columns must name a column for each field, as {{question: Problem}}, not {columns!r}")


def own_prompt(task: Task) -> list[Message] | None:
    """Return the row's `prompt` if it is a list of messages."""
    prompt = task.get("prompt")
    if not isinstance(prompt, list):
        return None
    if not prompt or not all(map(_is_row_message, prompt)):
        raise InputError(
            f"{task.origin}: 'prompt' must be text, or messages with a role and text content or parts"
        )
    return prompt


def _is_row_message(value: object) -> bool:
    """A row's image part may be a path or a placeholder, until `with_row_images` reads it."""
    if isinstance(value, Mapping) and isinstance(parts := _content(value), list):
        return all(map(_is_row_part, parts)) and is_message({**value, "content": ""})
    return is_message(value)


def _content(message: Mapping[str, Any]) -> Any:
    """pandas holds a list as an array."""
    content = message.get("content")
    return content if isinstance(content, str) else unpacked(content)


def _is_row_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    kind = part.get("type")
    return kind in ("image", "image_url") or (kind == "text" and isinstance(part.get("text"), str))


def _tidied(message: Message) -> Message:
    """Parquet gives every message, and every part, the keys of all."""
    message = _without_nulls(message)
    if not isinstance(parts := _content(message), list):
        return message
    message["content"] = [*map(_without_nulls, parts)]
    return message if any(part["type"] != "text" for part in parts) else message | {"content": _text(message)}


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def with_fields(rows: Rows, columns: tuple[tuple[str, str], ...]) -> Rows:
    if not columns and "prompt" not in first_readable(rows):
        return rows
    return rows.replaced(OnDemand(functools.partial(_renamed, columns), rows))


def first_readable(rows: Rows) -> Task:
    tasks = (unless_bad(functools.partial(rows.__getitem__, index), "") for index in range(len(rows)))
    return next((task for task in tasks if not isinstance(task, BadRow)), Task({}))


def _renamed(columns: tuple[tuple[str, str], ...], row: Task) -> Task:
    fields = {**row, **_from_trainer_row(row)}
    return Task(fields | {name: _at(row, path) for name, path in columns}, row.origin)


def _at(row: Task, path: str) -> Any:
    if path in row or "." not in path:
        return row[path]
    first, rest = path.split(".", 1)
    inner = unpacked(row[first])
    if not isinstance(inner, Mapping):
        raise InputError(f"{row.origin}: {first!r} has no parts, so there is no {path!r}")
    return _at(Task(inner, f"{row.origin}: {first!r}"), rest)


def _from_trainer_row(row: Task) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    prompt = unpacked(row.get("prompt"))
    if isinstance(prompt, list) and prompt and all(map(_is_row_message, prompt)):
        fields["prompt"] = prompt = [*map(_tidied, prompt)]
        asked = [_text(message) for message in prompt if message["role"] == "user"]
        fields["question"] = row.get("question") or (asked or [_text(prompt[-1])])[-1]
    for name in ("reward_model", "reward_spec"):
        if isinstance(reward := unpacked(row.get(name)), Mapping) and reward.get("ground_truth") is not None:
            truth = reward["ground_truth"]
            fields["answer"] = truth["target"] if isinstance(truth, Mapping) and "target" in truth else truth
    return fields
