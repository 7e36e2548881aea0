"""Requests that the engines' tests share."""

import random

from toolgym_agent import SamplingParams
from toolgym_trainer import Datum

PROMPT = list(range(40, 90))


def scored(prompt, sample):
    positions = range(len(prompt), len(prompt) + len(sample.tokens))
    return Datum([*prompt, *sample.tokens], positions, {"weights": [1.0] * len(positions)})


async def sample(model, prompt=PROMPT, **params):
    return await model.sample(prompt, SamplingParams(**{"max_tokens": 8, **params}))


async def conversation(model, seed):
    """Three turns from a prompt that overlaps with those of other seeds."""
    rng = random.Random(seed)
    tokens, logprobs = [*PROMPT[: rng.choice([1, 20, 50])], rng.randrange(3)], []
    for turn in range(3):
        settings = {
            "max_tokens": rng.randint(1, 9),
            "temperature": rng.choice([0, 0.3, 1]),
            "seed": 3 * seed + turn,
        }
        result = await sample(model, tokens, **settings)
        tokens, logprobs = tokens + result.tokens + [9] * rng.randrange(3), logprobs + result.logprobs
    return tokens, logprobs
