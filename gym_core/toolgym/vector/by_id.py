"""Vector entry points, one for each task id: `toolgym.vector.by_id:me/Reverse-v0`.

Gymnasium does not tell a vector entry point which id is being made, and a spec only serialises when its
entry points are strings, so the id travels as the attribute's name.
"""

import functools
from collections.abc import Callable

from toolgym.vector.env import ChatVectorEnv


def __getattr__(env_id: str) -> Callable[..., ChatVectorEnv]:
    if env_id.startswith("__"):
        raise AttributeError(env_id)
    return functools.partial(ChatVectorEnv, env_id)
