"""Both retrievers' recall on public questions, and BM25's speed on large corpora beside SQLite's FTS5."""

import argparse
import json
import os
import re
import sqlite3
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from measuring import in_new_process

import toolgym

HOTPOT = "hotpotqa/hotpotqa_train.json"
WORDS_IN_A_PASSAGE = 100


def recall(data: Path) -> None:
    for retriever in ("bm25", "dense"):
        for name, file in (("XQuAD", "xquad/xquad.en.json"), ("HotpotQA", HOTPOT)):
            env = gym.make("toolgym/Search-v0", data=data / file, retriever=retriever).unwrapped
            tasks = [env.task_at(index) for index in range(env.num_tasks)]
            started = time.perf_counter()
            shares = [share_found(task, env.search(task["question"])) for task in tasks]
            each = 1000 * (time.perf_counter() - started) / len(tasks)
            print(f"{retriever:5} {name:8} recall@3 {statistics.fmean(shares):.3f}, {each:.1f} ms a search")


def share_found(task: toolgym.Task, shown: str) -> float:
    if "supporting_facts" not in task:
        return float(task["context"] in shown)
    titles = {title for title, _ in task["supporting_facts"]}
    return statistics.fmean(f"] {title}\n" in shown for title in titles)


def write_corpus(data: Path, path: Path, size: int) -> None:
    """Words are as frequent as in HotpotQA's passages, and one in twenty is from a long tail of rare ones."""
    text = (data / "hotpotqa/hotpotqa_train_corpus.json").read_text(encoding="utf-8")
    sentences = (sentence for passage in json.loads(text).values() for sentence in passage)
    counts = Counter(re.findall(r"\w+", " ".join(sentences)))
    words, rng = np.array(list(counts.elements()), dtype=object), np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(size):
            rare = [f"w{number}" for number in rng.integers(size, size=WORDS_IN_A_PASSAGE // 20)]
            common = words[rng.integers(len(words), size=WORDS_IN_A_PASSAGE - len(rare))]
            file.write(json.dumps({"title": rare[0], "text": " ".join([*common, *rare])}) + "\n")


def timed(search: Callable[[str], object], questions: list[str], started: float) -> str:
    ready, seconds = time.perf_counter() - started, []
    for question in questions:
        before = time.perf_counter()
        search(question)
        seconds.append(time.perf_counter() - before)
    mean, worst = 1000 * np.mean(seconds), 1000 * max(seconds)
    return f"ready in {ready:5.1f} s, {mean:6.1f} ms a search, {worst:.0f} at most"


def ours(corpus: Path, questions: list[str]) -> str:
    started = time.perf_counter()
    env = gym.make("toolgym/Search-v0", data=[{"question": "q", "answer": "a"}], corpus=corpus)
    return timed(env.unwrapped.search, questions, started)


def fts5(corpus: Path, questions: list[str]) -> str:
    started, database = time.perf_counter(), sqlite3.connect(corpus.with_suffix(".sqlite"))
    database.execute("CREATE VIRTUAL TABLE passages USING fts5(title, text, tokenize=porter)")
    with corpus.open(encoding="utf-8") as file, database:
        database.executemany("INSERT INTO passages VALUES (:title, :text)", map(json.loads, file))
    query = "SELECT * FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT 3"

    def search(question: str) -> object:
        words = re.findall(r"\w{4,}", question)  # in place of a list of stop words
        return database.execute(query, [" OR ".join(f'"{word}"' for word in words)]).fetchall()

    return timed(search, questions, started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("TOOLGYM_TEST_DATA"), help="the public data"
    )
    parser.add_argument("--sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    questions = [row["question"] for row in json.loads((arguments.data / HOTPOT).read_text(encoding="utf-8"))]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOOLGYM_CACHE"] = folder
        recall(arguments.data)
        for size in arguments.sizes:
            write_corpus(arguments.data, corpus := Path(folder, f"{size}.jsonl"), size)
            print(f"{size} passages, {corpus.stat().st_size // 2**20} MiB")
            peers = [("FTS5", fts5)] * (size == arguments.sizes[0])
            for name, run in (("indexing", ours), ("cached", ours), *peers):
                report, peak = in_new_process(run, corpus, questions)
                print(f"  {name:9} {report}, peak {peak} MiB", flush=True)


if __name__ == "__main__":
    main()
