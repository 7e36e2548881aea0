"""Whether SmolLM2-135M-Instruct learns level 1 of FunctionCall-v0: a short warm start, and then GRPO.

The score is on the test split, whose names, places and numbers are not in any training request.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from toolgym_trainer import train

TASK = {"id": "toolgym/FunctionCall-v0", "kwargs": {"level": 1}, "max_reply_tokens": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100, help="How many test tasks.")
    arguments = parser.parse_args()
    shared = {"env": TASK, "checkpoint": {"best": False}, "eval": {"tasks": arguments.tasks}}
    with tempfile.TemporaryDirectory() as folder:
        warm, started = Path(folder, "sft"), time.monotonic()
        sft = {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "steps": 3,
            "tasks_per_step": 4,
            "group_size": 1,
        }
        sft |= {"algorithm": {"name": "sft", "episodes": "solutions"}, "optimizer": {"learning_rate": 1e-4}}
        first = train(shared | sft, warm)
        rl = {
            "model": str(warm),
            "seed": 1,
            "steps": 8,
            "tasks_per_step": 4,
            "optimizer": {"learning_rate": 2e-5},
        }
        second = train(shared | rl, Path(folder, "rl"))
    scores = {"base": first["eval_before"], "warm start": first["eval_after"], "GRPO": second["eval_after"]}
    print(json.dumps(scores | {"minutes": round((time.monotonic() - started) / 60, 1)}))


if __name__ == "__main__":
    main()
