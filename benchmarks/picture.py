"""The recipe `picture`, and then its model on the same unseen tasks with the pictures blanked.

It takes about 35 minutes on one core. A run that is there already is not trained again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from toolgym_agent import load_episodes, score
from toolgym_trainer import load_recipe


def toolgym(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "toolgym_cli", *map(str, arguments)], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/picture"))
    run, recipe = parser.parse_args().out, load_recipe("picture")
    if not (run / "summary.json").exists():
        toolgym("train", "picture", "--out", run)
    blank = run.with_name(f"{run.name}-blank.jsonl")
    limits = f"--tasks={recipe.eval.tasks}", f"--max-tokens={recipe.env.max_reply_tokens}", "--resume"
    toolgym("eval", recipe.env.id, "level=1", "blank=true", "--model", run, *limits, "--out", blank)
    for name, path in (
        ("before", run / "episodes/eval-000000.jsonl"),
        ("after", run / f"episodes/eval-{recipe.steps:06d}.jsonl"),
        ("after, with blank pictures", blank),
    ):
        scores = score(load_episodes(path))
        print(
            json.dumps({"model": name, "tasks": scores.tasks, "reward": scores.mean, "95%": scores.interval})
        )


if __name__ == "__main__":
    main()
