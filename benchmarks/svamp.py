"""The recipes `svamp-sft` and `svamp` on all of SVAMP, with the base model and a second seed for RL.

Run it in a folder that holds a clone of arkilpatel/SVAMP. It takes over two hours on two cores. What is
there already is not done again.
"""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

from toolgym_agent import load_episodes
from toolgym_trainer import load_recipe

BASE_TASKS = 160


def toolgym(*arguments: object, unless: str) -> None:
    if not Path(unless).exists():
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "toolgym_cli", *map(str, arguments)], check=True, stdout=sys.stderr
        )
        print(json.dumps({"made": unless, "minutes": round((time.monotonic() - started) / 60, 1)}))


def rewards(path: str) -> dict[int, float]:
    return {episode.index: episode.reward or 0.0 for episode in load_episodes(path)}


def main() -> None:
    sft, rl = load_recipe("svamp-sft"), load_recipe("svamp")
    toolgym("train", "svamp-sft", "--out=runs/svamp-sft", unless="runs/svamp-sft/summary.json")
    toolgym("train", "svamp", "--out=runs/svamp", unless="runs/svamp/summary.json")
    # The first seed's run has scored the starting weights, so this one does not.
    toolgym(
        "train", "svamp", "--out=runs/svamp-2", "seed=2", "eval.tasks=2", unless="runs/svamp-2/summary.json"
    )
    limits = f"--max-tokens={rl.env.max_reply_tokens}", f"--max-turns={rl.env.max_turns}", "--concurrency=80"
    for model, tasks, out in (("runs/svamp-2", 1000, "seed2.jsonl"), (sft.model, BASE_TASKS, "base.jsonl")):
        toolgym("eval", rl.env.id, "--model", model, *limits, "--tasks", tasks, "--out", out, unless=out)
    start = rewards("runs/svamp/episodes/eval-000000.jsonl")
    for name, own in (("base", rewards("base.jsonl")), ("SFT", start)):
        print(json.dumps({"model": name, "tasks": len(own), "reward": fmean(own.values())}))
    for seed, path in ((1, f"runs/svamp/episodes/eval-{rl.steps:06d}.jsonl"), (2, "seed2.jsonl")):
        own = rewards(path)
        gains = [own[index] - start[index] for index in start]
        result = {"model": f"SFT and RL, seed {seed}", "tasks": len(own), "reward": fmean(own.values())}
        interval = 1.96 * stdev(gains) / math.sqrt(len(gains))
        print(
            json.dumps(result | {"gain": round(fmean(gains), 4), "paired 95% interval": round(interval, 4)})
        )


if __name__ == "__main__":
    main()
