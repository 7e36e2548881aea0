"""A real model learning through the Tinker server: the quick start, and the cookbook's recipes.

The quick start is also run in process, where it samples the same tokens, so the two do the same work.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import tinker
import tinker_cookbook
from tinker_cookbook.renderers import get_renderer

from toolgym_trainer import load_recipe, train

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from learning import metrics_of
from serving import Server, serve
from support import SMOL

ADAPTER = "lora.rank=16", "optimizer.learning_rate=2e-4"
CONVERSATIONS = Path(tinker_cookbook.__file__).with_name("example_data") / "conversations.jsonl"
UNSEEN = 32
RECIPES = {
    "math_rl": (
        "env/all/reward/total",
        "env=arithmetic group_size=8 groups_per_batch=8 learning_rate=2e-4 max_steps=20",
    ),
    "chat_sl": ("train_mean_nll", "dataset={seen} batch_size=8 max_length=256 learning_rate=1e-3"),
    "multiplayer_rl.guess_number": (
        "env/all/reward/total",
        "batch_size=2 group_size=4 max_tokens=8 eval_every=0 max_steps=2",
    ),
}


def quick_start(out: Path, *settings: str) -> dict:
    summary = train(load_recipe(None, [*ADAPTER, *settings]), out)
    lines = metrics_of(out)
    return {
        "before": summary["eval_before"],
        "after": summary["eval_after"],
        "seconds": [round(line["sample_seconds"] + line["learn_seconds"], 1) for line in lines],
        "groups_trained": [line["groups_trained"] for line in lines],
        "step_seconds": round(fmean(line["sample_seconds"] + line["learn_seconds"] for line in lines), 2),
    }


def unseen_loss(sampler: tinker.SamplingClient, conversations: list[str]) -> float:
    """The mean negative logprob of the assistant's tokens. A training batch's own varies with the batch."""
    renderer, losses = get_renderer("qwen3_instruct", sampler.get_tokenizer()), []
    for line in conversations:
        tokens, weights = renderer.build_supervised_example(json.loads(line)["messages"])
        logprobs = sampler.compute_logprobs(tokens).result()
        losses += [-logprob for logprob, weight in zip(logprobs, weights, strict=True) if weight]
    return round(fmean(losses), 3)


def cookbook(server: Server, out: Path, name: str) -> dict:
    conversations = CONVERSATIONS.read_text(encoding="utf-8").splitlines(keepends=True)
    (seen := out / "seen.jsonl").write_text("".join(conversations[:-UNSEEN]), encoding="utf-8")
    metric, arguments = RECIPES[name][0], RECIPES[name][1].format(seen=seen)
    common = f"model_name={SMOL}", "renderer_name=qwen3_instruct", f"log_path={out / name}"
    command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}.train", *common, *arguments.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    result = {metric: [round(line[metric], 2) for line in metrics_of(out / name) if metric in line]}
    if name == "chat_sl":
        final = json.loads((out / name / "checkpoints.jsonl").read_text().splitlines()[-1])["sampler_path"]
        with server.connect() as service:
            samplers = (service.create_sampling_client(path, SMOL).result() for path in (None, final))
            result["unseen_loss"] = [unseen_loss(sampler, conversations[-UNSEEN:]) for sampler in samplers]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument(
        "--only", nargs="+", choices=["quickstart", *RECIPES], default=["quickstart", *RECIPES]
    )
    out = (arguments := parser.parse_args()).out
    out.mkdir(parents=True)
    with serve(SMOL, out) as server:
        os.environ.update(server.environment)
        for name in arguments.only:
            if name == "quickstart":
                remote, local = quick_start(out / "remote", "backend=tinker"), quick_start(out / "local")
                result = {
                    "remote": remote,
                    "local": local,
                    "ratio": round(remote["step_seconds"] / local["step_seconds"], 3),
                }
            else:
                result = cookbook(server, out, name)
            print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()
