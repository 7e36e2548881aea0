"""A task of your own: rows, a tool and a verifier. From this folder: toolgym play reverse:me/Reverse-v0"""

import toolgym

WORDS = ["stressed", "drawer", "reward", "deliver", "straw", "stop", "flow", "parts", "time", "star"]


def reverse(text: str) -> str:
    """Reverse a string."""
    return text[::-1]


def exact(response: str, task: toolgym.Task) -> bool:
    return response.strip() == task.text("answer")


rows = [
    {"question": f"Spell {word} backwards. Reply with that word alone.", "answer": word[::-1]}
    for word in WORDS
]
toolgym.register("me/Reverse-v0", data=rows, verifier=exact, tools=[reverse])
