"""Measure a model as a judge of GSM8K answers, against the publisher's labels. Start its server first."""

import argparse
import dataclasses
import json
import os
from pathlib import Path

from toolgym import verifiers

SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("TOOLGYM_TEST_DATA"), help="the public data"
    )
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--questions", type=int, default=8)
    arguments = parser.parse_args()
    lines = (arguments.data / "gsm8k/example_model_solutions.jsonl").read_text(encoding="utf-8").split("\n")
    rows = [
        {
            "question": row["question"],
            "answer": row["ground_truth"].rpartition("A:")[2].strip(),
            "response": "The answer is" + row[solver]["solution"].rpartition("A:")[2],
            "correct": row[solver]["is_correct"],
        }
        for row in map(json.loads, lines[: arguments.questions])
        for solver in SOLVERS
    ]
    settings = {"retries": 0, "concurrency": 1, "extra_body": {"max_tokens": 64}}
    for judge in (
        verifiers.Judge(arguments.base_url, arguments.model, **settings),
        verifiers.RankingJudge(arguments.base_url, arguments.model, shuffle=False, **settings),
    ):
        print(
            type(judge).__name__, json.dumps(dataclasses.asdict(verifiers.measure(judge, rows))), flush=True
        )
    print(f"{sum(row['correct'] for row in rows)} of the {len(rows)} responses are labelled right")


if __name__ == "__main__":
    main()
