"""Tasks made from a project: seeded bugs that its tests catch reliably."""

import hashlib
import json
import logging
import os
import random
import re
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, zip_longest
from pathlib import Path

from toolgym import InputError
from toolgym.cache import built_once, cache_home
from toolgym.chat.markup import fenced
from toolgym.data.sources import Row
from toolgym_sandboxes import SandboxExhaustedError
from toolgym_tasks.repo.issue import Issue
from toolgym_tasks.repo.mutations import Mutation, functions_in, mutations_of
from toolgym_tasks.repo.outcomes import Outcomes, Place
from toolgym_tasks.repo.patches import lines_of, make_patch
from toolgym_tasks.repo.project import Project
from toolgym_tasks.repo.protection import is_test
from toolgym_tasks.repo.uploaded import UploadedCheckout
from toolgym_tasks.sandboxing import Sandboxes

logger = logging.getLogger(__name__)

SUITE_SECONDS = 1800.0
_CLEAN_RUNS = 3
_TRIES_FOR_A_BUG = 20
_SCREENING_TESTS = 40
_TEST_SHARE = 4  # one function in this many has its bugs in the test split
_SHOWN_CHARACTERS = 2000
_ADDRESS = re.compile(r"\b0x[0-9a-f]{6,}")


def planted_rows(
    project: Project, sandboxes: Sandboxes, count: int, seed: int, timeout: float | None
) -> Path:
    """Return a folder with `train.jsonl` and `test.jsonl`. It is made once for each state of the project."""

    def build(folder: Path) -> None:
        rows = _Planter(project, sandboxes, timeout or SUITE_SECONDS).plant(count, random.Random(seed))
        for split, own in rows.items():
            (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in own), "utf-8")

    key = repr(
        (
            project.name_and_version,
            sorted(project.digests.items()),
            sandboxes.backend,
            sandboxes.settings[1:],
            count,
            seed,
        )
    )
    folder = cache_home() / "bugs-1" / hashlib.sha256(key.encode()).hexdigest()[:24]
    return built_once(folder, build, "the planted bugs")


def bug_row(files: Mapping[str, str], path: str, broken: str, failing: Iterable[Place]) -> dict[str, str]:
    """The patches of a task. The tests at `failing` are taken out of the model's checkout."""
    lines = defaultdict(set)
    for file, line in failing:
        lines[file].add(line)
    tests = {file: files[file] for file in lines}
    hidden = {file: _without(files[file], own) for file, own in lines.items()}
    return {
        "setup_patch": make_patch({path: files[path], **tests}, {path: broken, **hidden}),
        "patch": make_patch({path: broken}, {path: files[path]}),
        "test_patch": make_patch(hidden, tests),
    }


def _without(source: str, first_lines: set[int]) -> str:
    lines, functions = lines_of(source), functions_in(source)
    for first in sorted(first_lines & functions.keys(), reverse=True):
        indent, last = lines[first - 1][: functions[first].col_offset], functions[first].end_lineno or first
        while last < len(lines) and not lines[last].strip():
            last += 1
        lines[first - 1 : last] = [f"{indent}pass\n\n"] if indent else []  # a class needs a body
    return "".join(lines)


class _Planter:
    def __init__(self, project: Project, sandboxes: Sandboxes, timeout: float) -> None:
        self._project, self._pool, self._timeout = project, sandboxes.pool, timeout
        self._name = project.name_and_version[0]
        self._texts = dict(_python_texts(project))
        self._stable: tuple[str, ...] = ()
        self._places: dict[str, Place] = {}
        self._callers: dict[Place, list[str]] = defaultdict(list)
        self._seconds = 0.0

    def plant(self, count: int, rng: random.Random) -> dict[str, list[Row]]:
        logger.info("Planting %d bugs in %s. They are kept for the next time.", count, self._name)
        self._run_clean()
        candidates = islice(self._candidates(rng), count * _TRIES_FOR_A_BUG)
        found: list[tuple[Place, Row]] = []
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            while batch := list(islice(candidates, count - len(found))):
                for (path, mutation), row in zip(batch, threads.map(self._row_of, batch), strict=True):
                    found += [((path, mutation.function), row)] if row else []
                logger.info("%d of %d bugs are planted.", len(found), count)
        if not found:
            raise InputError(
                f"no bug in {self._name} breaks two of its {len(self._stable)} passing tests, "
                f"which call {len(self._callers)} of its functions"
            )
        if len(found) < count:
            logger.warning("The tests of %s caught only %d of the bugs tried.", self._name, len(found))
        held_out = set([*dict.fromkeys(place for place, _ in found)][_TEST_SHARE - 1 :: _TEST_SHARE])
        return {
            split: [row for place, row in found if (place in held_out) == (split == "test")]
            for split in ("train", "test")
        }

    def _run_clean(self) -> None:
        """Find the tests that always pass, and the functions that each calls."""
        traced = self._test("", (), self._timeout, trace=True)
        self._stable, self._places = tuple(traced.having("PASSED")), traced.places
        self._require_passes(traced)
        for _ in range(_CLEAN_RUNS - 1):
            started = time.monotonic()
            again = self._test("", self._stable, self._timeout)
            self._stable = tuple(test for test in self._stable if again.statuses.get(test) == "PASSED")
            self._seconds = time.monotonic() - started
            self._require_passes(again)
        if left_out := sorted({*traced.having("PASSED", "FAILED", "ERROR")} - {*self._stable}):
            logger.warning(
                "Leaving out %d tests of %s that fail or vary with no bug planted. The first: %s %s",
                *(len(left_out), self._name, left_out[0], traced.messages.get(left_out[0], "")[:200]),
            )
        for test in self._stable:
            for place in traced.called.get(test, ()):
                if place[0] in self._texts and not is_test(place[0]):
                    self._callers[place].append(test)

    def _require_passes(self, outcomes: Outcomes) -> None:
        if outcomes.fault or not self._stable:
            cause = outcomes.fault or "no test passes"
            raise InputError(
                f"pytest cannot test {self._name} in the sandbox: {cause}. Name what it needs in packages=, "
                f"or give an image=. Its output ends:\n{outcomes.log[-1000:]}"
            )

    def _candidates(self, rng: random.Random) -> Iterator[tuple[str, Mutation]]:
        """Each function has its turn before any has a second, so that the bugs are spread out."""
        by_function = defaultdict(list)
        test_files = {file for file, _ in self._places.values()}
        for path in sorted({path for path, _ in self._callers} - test_files):
            for mutation in mutations_of(self._texts[path]):
                if len(self._callers.get((path, mutation.function), ())) > 1:
                    by_function[path, mutation.function].append((path, mutation))
        queues = [rng.sample(own, len(own)) for own in by_function.values()]
        rng.shuffle(queues)
        return (candidate for turn in zip_longest(*queues) for candidate in turn if candidate)

    def _row_of(self, candidate: tuple[str, Mutation]) -> Row | None:
        path, mutation = candidate
        broken = mutation.applied(self._texts[path])
        bug, seconds = make_patch({path: self._texts[path]}, {path: broken}), 10 + 3 * self._seconds
        callers = self._callers[path, mutation.function]
        screened = self._test(bug, callers[:: -(-len(callers) // _SCREENING_TESTS)], seconds)
        if screened.fault or not screened.having("FAILED"):
            return None
        runs = [self._test(bug, self._stable, seconds) for _ in range(2)]
        statuses = {test: {run.statuses.get(test) for run in runs} for test in self._stable}
        failing = [test for test, own in statuses.items() if own <= {"FAILED", "ERROR"}]
        passing = [test for test, own in statuses.items() if own == {"PASSED"}]
        # With one failing test, the issue would show all that is graded.
        if any(run.fault for run in runs) or len(failing) < 2 or not passing:
            return None
        if not (sources := {test: source for test in failing if (source := self._source_of(test))}):
            return None
        shown = min(sources, key=lambda test: len(sources[test]))
        places = [self._places[test] for test in sources]
        return {
            "instance_id": f"{self._name}-{hashlib.sha256(bug.encode()).hexdigest()[:10]}",
            "repo": self._name,
            "problem_statement": self._symptom(shown, sources[shown], runs[0].messages[shown], len(failing)),
            **bug_row(self._texts, path, broken, places),
            "FAIL_TO_PASS": failing,
            "PASS_TO_PASS": passing,
            "seconds": round(60 + 10 * self._seconds),
        }

    def _symptom(self, test: str, source: str, message: str, failing: int) -> str:
        source = textwrap.dedent(source)[:_SHOWN_CHARACTERS]
        return (
            f"{self._name} has a bug, which makes {failing} new tests fail. They are not in the repository "
            f"yet. This is one of them, {test[:300]}:\n\n{fenced(source)}\n\nIt fails with:\n\n"
            + textwrap.indent(_ADDRESS.sub("0x…", message) or "an error in its set-up", "    ")
        )

    def _source_of(self, test: str) -> str:
        """It is empty for a test that is no function in the project's test files."""
        file, line = self._places.get(test, ("", 0))
        if not (function := functions_in(source := self._texts.get(file, "")).get(line)):
            return ""
        return "".join(lines_of(source)[function.lineno - 1 : function.end_lineno])

    def _test(self, bug: str, tests: Iterable[str], timeout: float, trace: bool = False) -> Outcomes:
        issue = Issue(id=self._name, setup_patch=bug, pass_to_pass=tuple(tests))
        try:
            with self._pool.open_timed() as sandbox:
                return UploadedCheckout(sandbox, self._project, issue).test({}, timeout, trace)
        except SandboxExhaustedError as error:
            return Outcomes(fault=str(error))


def _python_texts(project: Project) -> Iterator[tuple[str, str]]:
    for path, (_, content) in project.files.items():
        if path.endswith(".py") and (text := content.decode(errors="replace")).encode() == content:
            yield path, text
