"""The agent loop's own time for a turn, early and late in a long episode. Sampling and tools take none."""

import argparse
import asyncio
import json
import time
from itertools import pairwise
from statistics import fmean

import gymnasium as gym

import toolgym
from toolgym_agent import Budget, Renderer, Sample, TokenPolicy, rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 2048


def shell(command: str) -> str:
    """Run a command."""
    return "\n".join(f"client-{line} /page/{line} 200" for line in range(12))


toolgym.register("benchmark/Shell-v0", data=[{"question": "Look."}], verifier=lambda *_: 0, tools=[shell])


class Instant:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.times = tokens, []

    async def sample(self, prompt, params) -> Sample:
        self.times.append(time.perf_counter())
        return Sample(self.tokens, [0.0] * len(self.tokens), [0] * len(self.tokens), cut_off=False)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1000)
    turns, tokenizer = parser.parse_args().turns, AutoTokenizer.from_pretrained(MODEL)
    reply = tokenizer.encode(
        '<tool_call>{"name": "shell", "arguments": {"command": "ls"}}</tool_call><|im_end|>'
    )
    for when_full in ("drop", "clip", "summarise"):
        policy = TokenPolicy(sampler := Instant(reply), Renderer(tokenizer), context_length=WINDOW)
        envs = gym.make_vec("benchmark/Shell-v0", 1, max_turns=turns)
        (episode,) = asyncio.run(
            rollout(envs, policy, budget=Budget(max_reply_tokens=128, when_full=when_full))
        )
        gaps = [1000 * (after - before) for before, after in pairwise(sampler.times)]
        early, late = fmean(gaps[:100]), fmean(gaps[-100:])
        figures = {"first_100_ms": early, "last_100_ms": late, "ratio": late / early}
        counts = {"when_full": when_full, "turns": len(episode.rewards), "branches": len(episode.branches)}
        print(json.dumps(counts | {name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
