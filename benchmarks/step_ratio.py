"""Run peer_step.py and then grpo_step.py with the same flags, and print both results and their ratio.

With --products, products.py takes the peer's place, and the ratios are toolgym's times over its times.
"""

import json
import subprocess
import sys
from pathlib import Path


def run(script: str) -> dict:
    flags = [flag for flag in sys.argv[1:] if flag != "--products"]
    output = subprocess.check_output([sys.executable, Path(__file__).with_name(script), *flags], text=True)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    peer, own = run("products.py" if "--products" in sys.argv else "peer_step.py"), run("grpo_step.py")
    if own["sampled_tokens"] < 0.99 * own["turns"] * own["new_tokens"]:
        sys.exit(f"toolgym's samples ended early, so it did less work: {own}")
    if "--products" in sys.argv:
        ratios = {name: round(own[name] / peer[name], 2) for name in ("step_s", "generate_s")}
        print(json.dumps({"products": peer, "toolgym": own, "over_products": ratios}))
    else:
        print(json.dumps({"peer": peer, "toolgym": own, "ratio": round(peer["step_s"] / own["step_s"], 2)}))
