"""Steps a second of the vector env and the agent loop, when the policy and the tool take no time.

An episode is seven calls and an answer. Its peer is the same env stepped in a plain loop, with no threads.
"""

import argparse
import asyncio
import json
import time
from contextlib import closing

import gymnasium as gym

import toolgym
from toolgym_agent import Reply, rollout

TURNS, EPISODES = 8, 8192
CALL = '<tool_call>{"name": "echo", "arguments": {"text": "hello"}}</tool_call>'


def echo(text: str) -> str:
    """Say it back."""
    return text


toolgym.register(
    ID := "benchmark/Echo-v0",
    data=[{"question": "Greet me.", "answer": "hello"}],
    verifier=lambda response, task: response == task["answer"],
    tools=[echo],
)


class Instant:
    async def reply(self, episode, *, max_tokens, seed):
        return Reply(CALL if len(episode.rewards) < TURNS - 1 else "hello")


def plain_loop() -> float:
    env, started = gym.make(ID), time.perf_counter()
    for seed in range(EPISODES):
        env.reset(seed=seed)
        for action in [CALL] * (TURNS - 1) + ["hello"]:
            env.step(action)
    return EPISODES * TURNS / (time.perf_counter() - started)


def in_flight(slots: int) -> float:
    with closing(gym.make_vec(ID, slots)) as envs:
        started = time.perf_counter()
        episodes = asyncio.run(rollout(envs, Instant(), [0] * (EPISODES // 8), group_size=8))
        seconds = time.perf_counter() - started
    assert all(episode.reward == 1 for episode in episodes)
    return EPISODES * TURNS / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, nargs="+", default=[64, 512, 4096])
    slots = parser.parse_args().slots
    print(
        json.dumps({"plain_loop": round(plain_loop())} | {count: round(in_flight(count)) for count in slots})
    )


if __name__ == "__main__":
    main()
