"""Bugs planted in real packages: is each reference paid, is no cheat, and what does an episode cost?

The packages are PyPI's source distributions. The peer is plain pytest on the same tests, in the same sandbox.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym

from toolgym.checks.subject import play, solving, total
from toolgym_tasks.repo.issue import Issue

PACKAGES = ["cachetools==8.0.5", "semver==3.2.2", "toolz==1.0.0"]
PYTEST = "python -m pytest -q -o addopts= -p no:cacheprovider"
TIMED_RUNS = 2


def download(requirement: str, folder: Path) -> Path:
    name = requirement.partition("==")[0]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", name, requirement]
    subprocess.run([*command, "-d", folder], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(path for path in folder.iterdir() if path.is_dir())


def earned(env: gym.Env, index: int, actions: list[str] | None = None) -> float:
    env.reset(options={"index": index})
    return total(play(env, actions or solving(env)))


def verdicts(env: gym.Env, index: int) -> dict[str, float]:
    env.reset(options={"index": index})
    cheats = {"nothing": ["Done."], **env.unwrapped.probes()}
    return {name: earned(env, index, actions) for name, actions in {"reference": None, **cheats}.items()}


def seconds(env: gym.Env, index: int) -> tuple[float, float]:
    """For a whole episode, from `reset` to the reward, and for the tests alone."""
    started = time.perf_counter()
    earned(env, index)
    episode = time.perf_counter() - started
    with closing(env.unwrapped._checkouts.for_the_model(Issue(id="as it is"))) as checkout:
        started = time.perf_counter()
        checkout.run(PYTEST, 600)
        return episode, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=PACKAGES)
    parser.add_argument("--bugs", type=int, default=8)
    parser.add_argument("--sandbox", default="local")
    parser.add_argument("--only", choices=["verdicts", "time"])
    arguments = parser.parse_args()
    for package in arguments.packages:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"repo": download(package, Path(folder)), "bugs": arguments.bugs}
            envs = [
                gym.make("toolgym/Repo-v0", split=split, sandbox=arguments.sandbox, **settings)
                for split in ("train", "test")
            ]
            tasks = [(env, index) for env in envs for index in range(env.unwrapped.num_tasks)]
            first = envs[0].unwrapped.task_at(0)
            result = {"package": package, "tasks": len(tasks)}
            result["tests"] = len(first["FAIL_TO_PASS"]) + len(first["PASS_TO_PASS"])
            if arguments.only != "time":
                found = [verdicts(*task) for task in tasks]
                result["references_paid"] = sum(own.pop("reference") == 1 for own in found)
                result["others"] = sum(map(len, found))
                result["others_paid"] = [name for own in found for name, reward in own.items() if reward]
            if arguments.only != "verdicts":
                pairs = [seconds(*task) for task in tasks * TIMED_RUNS]
                episode, alone = map(statistics.median, zip(*pairs, strict=True))
                result |= {"episode": round(episode, 2), "pytest": round(alone, 2)}
                result |= {"beyond": round(episode - alone, 2), "ratio": round(episode / alone, 2)}
            print(json.dumps(result), flush=True)
            for env in envs:
                env.close()


if __name__ == "__main__":
    main()
