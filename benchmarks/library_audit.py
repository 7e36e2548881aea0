"""The reward audit on skyrl-gym's and reasoning-gym's own graders. It prints a line of JSON for each."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import toolgym


def skyrl_rows(pairs: list[tuple[str, object]], key: str = "reward_spec", **more: object) -> list[dict]:
    return [
        {"prompt": [{"role": "user", "content": question}], key: {"ground_truth": truth}, **more}
        for question, truth in pairs
    ]


def skyrl_tasks(data: Path, folder: Path) -> dict[str, dict]:
    """With one turn, the search and SQL envs grade at once, and call no tool."""

    def lines(name: str) -> list[dict]:
        return [*map(json.loads, (data / name).read_text(encoding="utf-8").splitlines())][:200]

    gsm8k = skyrl_rows(
        [
            (row["question"], row["answer"].split("#### ")[1].replace(",", ""))
            for row in lines("gsm8k/test.jsonl")
        ]
    )
    aime = [(row["problem"], str(int(row["answer"]))) for row in lines("aime24/test.jsonl")]
    questions = [(row["question"], {"target": row["answer"]}) for row in lines("nq_open/NQ-open.dev.jsonl")]
    (folder / "spider").symlink_to(data.resolve() / "spider")
    spider = [
        skyrl_rows([(row["question"], row["query"])], db_id=row["db_id"], data="spider")[0]
        for row in json.loads((data / "spider/dev.json").read_text(encoding="utf-8"))[:400:4]
    ]
    sums = [
        (
            f"Read a number, and print it plus {n}.",
            json.dumps([{"input": "5\n", "output": f"{5 + n}\n", "testtype": "stdin"}]),
        )
        for n in range(1, 9)
    ]
    search = {"search_url": "", "topk": 1, "timeout": 1, "log_requests": False}
    return {
        "gsm8k": {"data": gsm8k},
        "gsm8k_multi_turn": {"data": gsm8k, "max_turns": 5},
        "aime": {"data": skyrl_rows(aime, "reward_model")},
        "search": {
            "data": skyrl_rows(questions),
            "env_config": search,
            "max_turns": 1,
            "solution": lambda task: f"<answer>{task['reward_spec']['ground_truth']['target'][0]}</answer>",
        },
        "text2sql": {
            "data": spider,
            "env_config": {"db_path": str(folder)},
            "max_turns": 1,
            "answer_form": "<think>So.</think><solution>{}</solution>",
        },
        "lcb": {
            "data": skyrl_rows(sums),
            "solution": lambda task: (
                f"```python\nprint(int(input()) + {task['prompt'][0]['content'][-2]})\n```"
            ),
        },
    }


def show(name: str, id: str, **kwargs: object) -> None:
    try:
        report = toolgym.audit(id, **kwargs)
    except toolgym.ToolgymError as error:
        print(json.dumps({"task": name, "error": str(error)}), flush=True)
        return
    findings = {
        each.kind: [each.count, each.tried, each.example[:80], each.detail[:80]] for each in report.findings
    }
    print(json.dumps({"task": name, "findings": findings, "notes": report.notes}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["skyrl-gym", "reasoning-gym"])
    if parser.parse_args().library == "skyrl-gym":
        with tempfile.TemporaryDirectory() as folder:
            for name, kwargs in skyrl_tasks(Path(os.environ["TOOLGYM_TEST_DATA"]), Path(folder)).items():
                show(name, "toolgym/SkyRL-v0", env_class=name, **kwargs)
        return
    from reasoning_gym.factory import DATASETS

    for name in sorted(DATASETS.keys() - {"composite"}):
        show(
            name,
            "toolgym/ReasoningGym-v0",
            dataset=name,
            partial_credit=True,
            tasks=8,
            ignore=["duplicate_rows"],
        )


if __name__ == "__main__":
    main()
