"""Markdown's code fences."""

import re
import textwrap
from collections.abc import Iterator

from toolgym.chat.messages import split_reasoning

_FENCE = re.compile(r"([^`~]*)(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")


def fenced(code: str, language: str = "python") -> str:
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def last_fence(response: str, wanted: re.Pattern[str]) -> str | None:
    """Return the last fence of the language after any reasoning or, failing that, the last with none."""
    visible = split_reasoning(response)[1]
    if "<think>" in visible.partition("```")[0]:
        return None
    fences = list(_fences(visible, wanted))
    labelled = [code for language, code in fences if wanted.fullmatch(language)]
    candidates = labelled or [code for language, code in fences if not language]
    return candidates[-1] if candidates else None


def _fences(text: str, wanted: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """A fence ends as in Markdown, or with the text. Its indentation is taken off its lines."""
    lines = iter(re.split(r"\r\n|\n", text))
    for line in lines:
        if len(line) > 1000 or not (opening := _FENCE.fullmatch(line)):
            continue
        indent, marker, language = opening.groups()
        if indent.strip() and not wanted.fullmatch(language):  # only a wanted fence opens after words
            continue
        body = []
        for inner in lines:
            bare = inner.strip()
            depth = len(inner) - len(inner.lstrip())
            is_marker = bare.startswith(marker) and not bare.lstrip(marker[0])[:1].strip()
            if is_marker and depth < len(indent) + 4:
                break
            body.append(inner.removeprefix(indent))
        else:  # never closed on a line of its own, though perhaps at the end of the last one
            body = "\n".join(body).rstrip().removesuffix(marker).split("\n")
        code = "\n".join(body) + "\n"
        yield language, textwrap.dedent(code) if indent.strip() else code
