"""What the page is told of runs. Each resource has a key, and is read only when it is asked for."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from toolgym.chat.calls import read_calls, split_calls
from toolgym.chat.images import ImageError
from toolgym.chat.messages import Message
from toolgym.errors import InputError, describe
from toolgym_agent import Trajectory, score
from toolgym_agent.storage import load_without_images
from toolgym_agent.stored_images import IMAGE_NAME, ImageFolder, url_of, urls_in
from toolgym_agent.trajectory import Branch
from toolgym_trainer.run.folder import RunFolder

_KEY = re.compile(r"(?P<part>episodes|tokens)/(?P<run>\d+)/(?:saved|(?P<kind>step|eval)-(?P<step>\d+))")
_AS_THEY_ARE = (
    *("task", "index", "group", "member", "seat", "opening", "reward", "rewards", "parts"),
    *("stop", "reason", "sampled_tokens", "tool_calls", "trained"),
)


class Run:
    """A run folder, or one file of episodes."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self._name = path, name
        self._folder = RunFolder(path) if path.is_dir() else None

    def check(self) -> None:
        if self._folder:
            self._folder.settings()
        else:
            load_without_images(self.path)

    def files(self) -> dict[str, tuple[str, int, Path]]:
        """By name, the kind, step and path of each file of episodes. The newest are first."""
        if not self._folder:
            return {"saved": ("saved", 0, self.path)}
        found = sorted(self._folder.episode_files(), key=lambda each: (-each[1], each[0]))
        return {path.stem: (kind, step, path) for kind, step, path in found}

    def file(self, kind: str | None, step: int) -> Path:
        return self._folder.episodes(kind or "", step) if self._folder else self.path

    def overview(self) -> dict[str, Any]:
        """What cannot be read is left out, and named among the `faults`."""
        files, folder, faults = self.files(), self._folder, []

        def unless_damaged(read: Callable[[], Any], otherwise: Any) -> Any:
            try:
                return read()
            except (InputError, OSError) as error:
                faults.append(describe(error))
                return otherwise

        settings = unless_damaged(folder.settings, {}) if folder else {}
        lines = unless_damaged(folder.metrics, []) if folder else []
        tests = {line["step"]: line["eval_reward"] for line in lines if "eval_reward" in line}
        listed = []
        for name, (kind, step, path) in files.items():
            stamp = unless_damaged(functools.partial(_stamp, path), "")
            if folder and stamp:  # a lone file may still be being written
                unless_damaged(functools.partial(_require_whole, path), None)
            listed.append({"name": name, "kind": kind, "step": step, "stamp": stamp})
            if kind == "eval" and step not in tests:
                tests[step] = unless_damaged(functools.partial(_mean_reward, path, stamp), None)
        return {
            "name": self._name,
            "model": settings.get("model"),
            "steps": settings.get("steps"),
            "metrics": lines,
            "tests": [{"step": step, "reward": tests[step]} for step in sorted(tests)],
            "warnings": unless_damaged(folder.warnings, []) if folder else [],
            "files": listed,
            "faults": faults,
        }

    def episodes(self, path: Path) -> list[dict[str, Any]]:
        return [
            {name: getattr(episode, name) for name in _AS_THEY_ARE}
            | {"messages": [*map(_shown, episode.messages)]}
            for episode in _read(path, _stamp(path))
        ]

    def tokens(self, path: Path) -> list[list[list[str]]] | None:
        """For each branch of each episode, its text in pieces: context, sampled, context and so on."""
        if not self._folder or not self._folder.tokenizer.is_file():
            return None
        tokenizer = _load_tokenizer(self._folder.tokenizer, _stamp(self._folder.tokenizer))
        return [_pieces(episode, tokenizer) for episode in _read(path, _stamp(path))]

    def image_folder(self) -> ImageFolder:
        return ImageFolder(self.file("step", 0))


class Runs:
    """A run that starts later in a folder of runs joins the others, which keep their numbers."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = [path.expanduser() for path in paths]
        self._above = os.path.commonpath([each.parent for path in self._paths for each in _runs_at(path)])
        self._runs: dict[Path, Run] = {}
        self._look_for_runs()
        for path in self._paths:
            if named := self._runs.get(path.resolve()):
                named.check()

    def read(self, key: str) -> Any:
        """Raise `KeyError` for a key that names nothing."""
        if key == "runs":
            self._look_for_runs()
            return [run.overview() for run in list(self._runs.values())]
        if key.startswith("images/") and IMAGE_NAME.fullmatch(name := key.removeprefix("images/")):
            return self._image(name)
        if not (match := _KEY.fullmatch(key)) or int(match["run"]) >= len(self._runs):
            raise KeyError(key)
        run = list(self._runs.values())[int(match["run"])]
        try:
            return getattr(run, match["part"])(run.file(match["kind"], int(match["step"] or 0)))
        except (InputError, OSError) as error:
            return {"fault": describe(error)}

    def _image(self, name: str) -> dict[str, Any]:
        """Runs on one task have the same images, so the key names no run, and a report holds each once."""
        folders = [run.image_folder() for run in list(self._runs.values())]
        faults = []
        for folder in [each for each in folders if (each.path / name).exists()] or folders[:1]:
            try:
                file = folder.read(name)
                return {"url": file.url, "size": file.size}
            except ImageError as error:
                faults.append(describe(error))
        return {"fault": faults[0]}

    def _look_for_runs(self) -> None:
        for given in self._paths:
            with suppress(InputError):  # it has been deleted since
                for path in _runs_at(given):
                    self._runs.setdefault(path, Run(path, os.path.relpath(path, self._above)))

    def all_keys(self) -> Iterator[str]:
        yield "runs"
        images: list[str] = []
        for number, run in enumerate(self._runs.values()):
            for name, (_, _, path) in run.files().items():
                yield from (f"episodes/{number}/{name}", f"tokens/{number}/{name}")
                images += _image_names(path)
        yield from (f"images/{name}" for name in dict.fromkeys(images))


def _image_names(path: Path) -> list[str]:
    with suppress(InputError, OSError):  # the page names a damaged file
        urls = (url for episode in _read(path, _stamp(path)) for url in urls_in(episode.messages))
        return [*filter(IMAGE_NAME.fullmatch, urls)]
    return []


def _runs_at(path: Path) -> list[Path]:
    if path.is_file() or RunFolder(path).config.is_file():
        return [path.resolve()]
    if not path.is_dir():
        raise InputError(f"there is no run folder {path}")
    if inside := sorted(each.resolve() for each in path.iterdir() if RunFolder(each).config.is_file()):
        return inside
    raise InputError(f"{path} holds no run: neither it nor a folder in it has a config.yaml")


def _require_whole(path: Path) -> None:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        if file.read(1) not in (b"\n", b"}"):
            raise InputError(f"the half-written last line of {path}")


def _stamp(path: Path) -> str:
    """A resumed run writes some steps again."""
    status = path.stat()
    return f"{status.st_mtime_ns}-{status.st_size}"


@functools.lru_cache(1)
def _read(path: Path, stamp: str) -> list[Trajectory]:
    return load_without_images(path)


@functools.cache
def _mean_reward(path: Path, stamp: str) -> float | None:
    episodes = load_without_images(path)
    return score(episodes).mean if any(each.reward is not None for each in episodes) else None


@functools.lru_cache(4)
def _load_tokenizer(path: Path, stamp: str) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no narrower kind
        raise InputError(f"cannot read {path}: {describe(error)}") from error


def _shown(message: Message) -> dict[str, Any]:
    """Text in which a call is faulty stays whole, so that the fault can be seen."""
    content = message.get("content")
    parts = [*map(_shown_part, content)] if isinstance(content, list) else []
    text = "".join(part.get("text", "") for part in parts) if parts else str(content or "")
    calls = read_calls({**message, "content": text}) if message.get("role") == "assistant" else []
    if calls and not message.get("tool_calls") and not any(call.fault for call in calls):
        text = split_calls(text)[0]
    shown = [call.fault or "{name}({arguments})".format(**call.to_openai("")["function"]) for call in calls]
    return {"role": str(message.get("role")), "text": text, "calls": shown} | (
        {"parts": parts} if parts else {}
    )


def _shown_part(part: Any) -> dict[str, str]:
    """The page is given no URL from a file, so it can load nothing but checked images."""
    if (url := url_of(part)) is not None:
        return (
            {"image": url}
            if IMAGE_NAME.fullmatch(url)
            else {"text": "[an image that is not saved as a file]"}
        )
    return {"text": str(part.get("text", part) if isinstance(part, dict) else part)}


def _pieces(episode: Trajectory, tokenizer: Tokenizer) -> list[list[str]]:
    branches = [tokenizer.decode_batch(_spans(own), skip_special_tokens=False) for own in episode.branches]
    if urls_in(episode.messages):
        for branch, pieces in zip(episode.branches, branches, strict=True):
            for placeholder in _repeated_special_tokens(branch, tokenizer):
                pieces[::2] = [_with_runs_counted(context, placeholder) for context in pieces[::2]]
    return branches


def _repeated_special_tokens(branch: Branch, tokenizer: Tokenizer) -> list[str]:
    """Saved tokens are plain ids, so this is how an image's placeholders are known."""
    repeated = {id for id, following in pairwise(branch.tokens) if id == following}
    return [text for id in repeated if not tokenizer.decode([id]) and (text := tokenizer.id_to_token(id))]


def _with_runs_counted(text: str, token: str) -> str:
    return re.sub(f"(?:{re.escape(token)}){{2,}}", lambda run: f"{token}×{len(run[0]) // len(token)}", text)


def _spans(branch: Branch) -> list[list[int]]:
    sampled = set(branch.positions)
    runs = groupby(range(len(branch.tokens)), sampled.__contains__)
    return [[branch.tokens[place] for place in places] for _, places in runs]
