"""Finding the code in a response."""

import re

from toolgym.chat.fences import last_fence

_PYTHON = re.compile(r"(?:python|py)[\d.]*", re.IGNORECASE)


def extract_code(response: str) -> str | None:
    return last_fence(response, _PYTHON)
