"""Make a vector env of a million rows, which are GSM8K's repeated. The peer is `datasets.load_dataset`."""

import argparse
import csv
import json
import os
import tempfile
import time
from pathlib import Path

from measuring import in_new_process


def write_files(data: Path, folder: Path, count: int) -> list[Path]:
    import pyarrow as pa
    import pyarrow.parquet

    published = [*map(json.loads, (data / "gsm8k/train.jsonl").read_text(encoding="utf-8").split("\n")[:-1])]
    rows = [
        {"question": f"{number}. {row['question']}", "answer": row["answer"].rpartition("#### ")[2]}
        for number in range(count)
        for row in [published[number % len(published)]]
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    (folder / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return sorted(folder.iterdir())


def ours(path: Path) -> float:
    import gymnasium as gym

    import toolgym  # noqa: F401  registers the tasks

    started = time.perf_counter()
    envs = gym.make_vec("toolgym/Math-v0", 32, data=path)
    envs.reset(options={"index": envs.task_env.num_tasks - 1})
    return time.perf_counter() - started


def peer(path: Path) -> float:
    import datasets

    datasets.disable_progress_bars()
    started, kind = time.perf_counter(), path.suffix[1:].replace("jsonl", "json")
    features = datasets.Features(dict.fromkeys(("question", "answer"), datasets.Value("string")))
    datasets.load_dataset(kind, data_files=str(path), features=features, cache_dir=str(path.parent / "cache"))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("TOOLGYM_TEST_DATA"), help="the public data"
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # or the peer reports each load to the hub
    with tempfile.TemporaryDirectory() as folder:
        for path in in_new_process(write_files, arguments.data, Path(folder), arguments.rows)[0]:
            figures = ("{:4.1f} s, {:4} MiB".format(*in_new_process(load, path)) for load in (ours, peer))
            print(
                f"{path.name:12} {path.stat().st_size // 2**20:4} MiB:",
                "; the peer ".join(figures),
                flush=True,
            )


if __name__ == "__main__":
    main()
