"""The tags that mark a call or an answer: finding the model's, and disarming everybody else's."""

import re

from toolgym.chat.messages import visible

_TAG = re.compile(
    r"<(?=/?(?:answer|solution|think|tool_call|tool_response|search|information|sql|observation)>)",
    re.IGNORECASE,
)


def last_tag(response: str, name: str) -> str | None:
    """Return what the last such tag after any reasoning holds. A thought or tag left open gives nothing."""
    _, opening, rest = (visible(response) or "").rpartition(f"<{name}>")
    content, closing, _ = rest.partition(f"</{name}>")
    return content.strip() if opening and closing else None


def inert(text: str) -> str:
    """Return a passage or a table that is no call or answer, even if the model repeats it word for word."""
    return _TAG.sub("&lt;", text).replace("```", "'''")
