"""How often the intervals of `eval` and `compare` hold the true value, and their width over a bootstrap's.

Each task's pass rate is drawn from a beta distribution. The second model's odds are 1.5 times as high.
"""

import argparse
import itertools
import json

import numpy as np

from toolgym_agent.scoring.intervals import difference_interval, mean_interval

RATES = {"alike": (20, 20), "spread": (1, 1), "all or none": (0.2, 0.2), "hard": (0.3, 5), "easy": (5, 0.3)}


def better(rates):
    return 1.5 * rates / (1 + 0.5 * rates)


def simulate(shape, tasks: int, samples: int, trials: int, graded: bool = False) -> dict[str, float]:
    """If `graded`, a reward is a draw from a beta distribution around its task's rate."""
    rng = np.random.default_rng(0)
    everything = rng.beta(*shape, 1_000_000)
    truths = {"mean": everything.mean(), "difference": (better(everything) - everything).mean()}
    held, widths, bootstrapped = ({name: [] for name in truths} for _ in range(3))

    def play(rates):
        if graded:
            return rng.beta(2 * rates + 1e-9, 2 * (1 - rates) + 1e-9, (samples, tasks)).T
        return (rng.random((samples, tasks)) < rates).T.astype(float)

    for _ in range(trials):
        first, second = play(rates := rng.beta(*shape, tasks)), play(better(rates))
        for name, (low, high), values in (
            ("mean", mean_interval(first.tolist()), first.mean(1)),
            ("difference", difference_interval(first.tolist(), second.tolist()), (second - first).mean(1)),
        ):
            held[name].append(low <= truths[name] <= high)
            widths[name].append(high - low)
            bootstrapped[name].append(
                np.ptp(np.quantile(rng.choice(values, (200, tasks)).mean(1), [0.025, 0.975]))
            )
    return {f"{name}_coverage": round(float(np.mean(held[name])), 3) for name in truths} | {
        f"{name}_width": round(sum(widths[name]) / sum(bootstrapped[name]), 2) for name in truths
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--graded", action="store_true", help="rewards between 0 and 1")
    arguments = parser.parse_args()
    for tasks, samples, name in itertools.product((16, 64, 256), (1, 4, 16), RATES):
        found = simulate(RATES[name], tasks, samples, arguments.trials, arguments.graded)
        print(json.dumps({"tasks": tasks, "samples": samples, "rates": name} | found), flush=True)


if __name__ == "__main__":
    main()
