"""The errors that toolgym raises. A model's mistake is never one of them."""

import difflib
import importlib.metadata
import importlib.util
import json
from collections.abc import Collection, Iterable


class ToolgymError(Exception):
    """Base of every error that toolgym raises on purpose."""


class InputError(ToolgymError, ValueError):
    """The user's id, setting, data or model cannot be used. Trying again will not help."""


class BadRowError(InputError):
    """One row cannot be used, and the others may be fine."""


class InfrastructureError(ToolgymError, RuntimeError):
    """A verifier, worker or service failed. The episode has no reward, and may be tried again."""


def describe(error: BaseException, limit: int = 300) -> str:
    """Return an exception as one bounded line."""
    text = " ".join(str(error).split())
    if not isinstance(error, ToolgymError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= limit else text[:limit] + "…"


def require_extra(extra: str, purpose: str, packages: Iterable[str]) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{purpose} needs {package}: {install_command(extra)}")


def install_command(extra: str) -> str:
    """toolgym is not on PyPI, so this names its source. It pins no torch, so an installed one stays."""
    found = next(iter(importlib.metadata.distributions(name="toolgym")), None)
    origin = json.loads((found and found.read_text("direct_url.json")) or "{}")  # PEP 610
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif "archive_info" in origin:
        source = origin["url"]
    else:
        return f'in your clone of toolgym, run `pip install ".[{extra}]"`'
    requirement = f"toolgym[{extra}] @ {source}"
    return f'run `pip install "{requirement}"`'


def require_choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"there is no {name} {value}; {suggestion(str(value), known)}")
    return value


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the likely one, or else all of them."""
    by_folded = {option.casefold(): option for option in sorted(known)}
    if not by_folded:
        return "there are none"
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7)
    return f"did you mean {by_folded[close[0]]}?" if close else f"choose from {', '.join(by_folded.values())}"
