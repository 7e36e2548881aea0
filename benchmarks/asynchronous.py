"""Trained episodes a second when tools are slow: in lockstep, on independent slots, and asynchronously.

A tiny model learns to write digits over four turns, and each turn's tool takes a log-normal time. All the
ways run the real loop, with the same number of slots.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

from matplotlib.figure import Figure

import toolgym
from toolgym_agent.episode import Episode
from toolgym_trainer import Monitor, train

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import save_tiny_model, share_of_digits

TURNS, GROUPS, GROUP_SIZE = 4, 4, 8
WAYS = {"lockstep": 0, "slots": 0, "asynchronous": 4}  # with each one's staleness


class Clock(Monitor):
    """It times the steps. In lockstep it also holds each episode until all that still run have caught up."""

    def __init__(self, lockstep: bool) -> None:
        self.lockstep = lockstep
        self.training = False
        self.curve: list[tuple[float, float]] = []
        self._started = self._running = self._waiting = 0
        self._turn = threading.Condition()

    def on_eval(self, step, episodes) -> None:
        self.training, self._started = True, time.perf_counter()

    def on_phase(self, name, episodes) -> None:
        self._running = episodes or self._running
        self.training &= name != "testing"

    def leave(self) -> None:
        with self._turn:
            self._running -= 1
            self._release_if_all_wait()

    def on_step(self, metrics) -> None:
        self.curve.append((time.perf_counter() - self._started, metrics["reward"] / TURNS))

    def wait_for_the_others(self) -> None:
        if self.lockstep:
            with self._turn:
                self._waiting += 1
                if not self._release_if_all_wait():
                    self._turn.wait()

    def _release_if_all_wait(self) -> bool:
        if all_wait := self._waiting >= self._running:
            self._waiting = 0
            self._turn.notify_all()
        return all_wait


def run(way: str, seed: int, model: str, arguments: argparse.Namespace) -> list[tuple[float, float]]:
    clock, latencies = Clock(way == "lockstep"), random.Random(seed)

    class SlowTool(toolgym.ChatEnv):
        def __init__(self, **kwargs) -> None:
            super().__init__([{"question": f"Q{n}"} for n in range(200)], max_turns=TURNS, **kwargs)

        def respond(self, response: str) -> toolgym.Turn:
            if clock.training:
                clock.wait_for_the_others()
                time.sleep(arguments.median * latencies.lognormvariate(0, arguments.sigma))
                clock.wait_for_the_others()
            return toolgym.Turn("More.", share_of_digits(response, self.task))

    toolgym.register(task := f"benchmark/{way}-v{seed}", SlowTool)
    recipe = {
        "model": model,
        "env": {"id": task, "max_reply_tokens": 32},
        "seed": seed,
        "steps": arguments.steps,
        "tasks_per_step": GROUPS,
        "group_size": GROUP_SIZE,
        "temperature": 0.5,
        "optimizer": {"learning_rate": 0.003},
        "rollout": {"staleness": WAYS[way], "slots": GROUPS * GROUP_SIZE},
    }

    async def play(episode: Episode, play=Episode.play):
        """A monitor hears of a cut-off episode only once its group has ended, and that waits for it."""
        try:
            return await play(episode)
        finally:
            clock.leave()

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Episode, "play", play):
        train(recipe, out, monitor=clock)
    return clock.curve


def plot(curves: dict[str, list[list[tuple[float, float]]]], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for number, (way, runs) in enumerate(curves.items()):
        for seed, curve in enumerate(runs):
            seconds, rewards = zip(*curve, strict=True)
            by_step.plot(range(1, len(curve) + 1), rewards, f"C{number}", alpha=0.7)
            by_time.plot(seconds, rewards, f"C{number}", alpha=0.7, label=None if seed else way)
    by_step.set(xlabel="step", ylabel="reward for a turn")
    by_step.locator_params(axis="x", integer=True)
    by_time.set(xlabel="seconds")
    by_time.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--median", type=float, default=0.2, help="a tool's median seconds")
    parser.add_argument("--sigma", type=float, default=1.0, help="the deviation of their logarithm")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="a picture file for the learning curves")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny_model(Path(folder), "talker")
        curves = {way: [run(way, seed, model, arguments) for seed in arguments.seeds] for way in WAYS}
    episodes = arguments.steps * GROUPS * GROUP_SIZE
    rates = {way: [episodes / curve[-1][0] for curve in runs] for way, runs in curves.items()}
    for way, runs in curves.items():
        result = {
            "way": way,
            "episodes_per_second": round(fmean(rates[way]), 2),
            "ratio": round(fmean(rates[way]) / fmean(rates["lockstep"]), 2),
            "ratio_by_seed": [round(a / b, 2) for a, b in zip(rates[way], rates["lockstep"], strict=True)],
            "curve": [round(fmean(reward for _, reward in step), 2) for step in zip(*runs, strict=True)],
        }
        print(json.dumps(result))
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
