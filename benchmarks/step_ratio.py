"""Run peer_step.py and then grpo_step.py with the same flags, and print both results and their ratio."""

import json
import subprocess
import sys
from pathlib import Path


def run(script: str) -> dict:
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name(script), *sys.argv[1:]], text=True
    )
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    peer, own = run("peer_step.py"), run("grpo_step.py")
    if own["sampled_tokens"] < 0.99 * own["turns"] * own["new_tokens"]:
        sys.exit(f"toolgym's samples ended early, so it did less work: {own}")
    print(json.dumps({"peer": peer, "toolgym": own, "ratio": round(peer["step_s"] / own["step_s"], 2)}))
