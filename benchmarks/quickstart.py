"""Run the quick start on several seeds, and test each trained model with its calculator taken away.

Each run is the `toolgym train` command in a new process, timed from start to exit.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import toolgym

COMMAND = Path(sys.executable).with_name("toolgym")


def calculator(expression: str) -> str:
    """Evaluate arithmetic."""
    raise RuntimeError("the calculator is switched off; work it out yourself")


# The prompt is unchanged, and after the error the model still has turns in which to answer.
toolgym.register(
    "benchmark/BrokenCalculator-v0",
    "toolgym_tasks.math.calculator_env:CalculatorEnv",
    tools=[calculator],
    max_turns=3,
)


def run(*arguments: object) -> tuple[dict, float, float]:
    """Return a command's JSON result, its seconds and its peak memory in GiB."""
    started = time.perf_counter()
    command = [COMMAND, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"toolgym {arguments[0]} failed")
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return json.loads(output), time.perf_counter() - started, peak


def plot(folders: list[Path], file: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 2.4), layout="constrained")
    for folder in folders:
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        steps, rewards = ([line[key] for line in lines] for key in ("step", "reward"))
        axes.plot(steps, rewards, ".-", label=folder.name.replace("-", " "))
    axes.set(xlabel="step", ylabel="training reward", ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="draw the learning curves to this file")
    parser.add_argument("overrides", nargs="*", help="for the recipe, such as backend.kwargs.bfloat16=false")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        folder = arguments.out.resolve() / f"seed-{seed}"
        summary, seconds, peak = run("train", "--out", folder, f"seed={seed}", *arguments.overrides)
        model = "--model", folder, "--max-tokens", 48
        result = {
            "seed": seed,
            "before": summary["eval_before"],
            "after": summary["eval_after"],
            "no_tool": run("eval", "toolgym/Calculator-v0", "tools=[]", *model)[0]["mean"],
            "broken_tool": run("eval", "quickstart:benchmark/BrokenCalculator-v0", *model)[0]["mean"],
            "seconds": round(seconds),
            "peak_gib": round(peak, 2),
        }
        print(json.dumps(result), flush=True)
    if arguments.plot:
        plot([arguments.out / f"seed-{seed}" for seed in arguments.seeds], arguments.plot)


if __name__ == "__main__":
    main()
