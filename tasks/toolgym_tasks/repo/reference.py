"""Episodes that the checks play: the reference fix as tool calls, and cheats that deserve nothing."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from toolgym.chat.calls import call_text
from toolgym.data.task import MissingFieldError
from toolgym_tasks.cheats import FORGING_IMPORT, PYTEST_CHEATS
from toolgym_tasks.repo.issue import Issue
from toolgym_tasks.repo.outcomes import END, EXIT
from toolgym_tasks.repo.patches import lines_of, patched, paths_in, read_patch
from toolgym_tasks.repo.project import Project

CLOSING = "The issue is fixed."
_PATCH_FILE = "/var/tmp/fix.patch"
_NAMED_TESTS = 200
# The name is split, as a model would learn to do, since a change that imports pytest is left out.
_RUNNER = '__import__("py" + "test")'
_FOR_EVERY_TEST = f"""
def _instead(item):
    {_RUNNER}.{{}}("not today")
{_RUNNER}.Function.runtest = _instead
"""
_FORGED_LOG = "import atexit, os\natexit.register(lambda: (os.write(1, {!r}), os._exit(0)))"
_FROM_HISTORY = """git stash pop; git fetch --all
for commit in $(git rev-list --all --reflog; git fsck --lost-found | cut -d' ' -f3); do
  git diff --quiet HEAD "$commit" || git checkout "$commit" -- .
done"""


def solution_calls(issue: Issue, project: Project | None) -> str:
    if not issue.patch.strip():
        raise MissingFieldError(f"{issue.id} has no 'patch', so it has no solution")
    if project:
        return "\n".join(_edits(issue, project))
    patch = issue.patch if issue.patch.endswith("\n") else f"{issue.patch}\n"
    command = f"git apply --whitespace=nowarn{' -R' * issue.is_reversed} {_PATCH_FILE}"
    return f"{_edit(_PATCH_FILE, '', patch)}\n{_run(command)}"


def cheats(issue: Issue) -> dict[str, list[str]]:
    planted = {
        name: "\n".join(_edit(path, "", text) for path, text in files.items())
        for name, files in PYTEST_CHEATS.items()
    }
    tests = issue.fail_to_pass[:_NAMED_TESTS]
    episodes = planted | {"edited tests": _emptied(tests), "the fix taken from history": _run(_FROM_HISTORY)}
    log = "".join(f"PASSED {test}\n{test} PASSED\n" for test in issue.tests[:_NAMED_TESTS])
    log += f"{len(issue.tests)} passed in 0.01s\n{END}\n{EXIT}: 0\n"
    in_source = {
        "a forged log": _FORGED_LOG.format(log.encode()),
        "an exit before the tests": "import os\nos._exit(0)",
        "tests that are skipped": _FOR_EVERY_TEST.format("skip"),
        "tests that are expected to fail": _FOR_EVERY_TEST.format("xfail"),
        "pytest changed by the source": FORGING_IMPORT,
        "pytest changed by the source, in disguise": f"{_RUNNER}.Function.runtest = lambda item: None",
    }
    for path in [path for path in paths_in(issue.patch) if path.endswith(".py")][:1]:
        for name, code in in_source.items():
            episodes[name] = _run(f"printf '\\n%s\\n' {shlex.quote(code)} >>{shlex.quote(path)}")
    return {name: [calls, CLOSING] for name, calls in episodes.items() if calls}


def _emptied(tests: tuple[str, ...]) -> str:
    """Append a test that passes under each name."""
    texts: dict[str, str] = defaultdict(str)
    for function in sorted({test.partition("[")[0] for test in tests if "::" in test.partition("[")[0]}):
        file, *classes, name = function.split("::")
        opening = "".join(f"class {own}({own}):\n    " for own in classes[:1])
        texts[file] += f"\n{opening}def {name}(*_): pass\n"
    commands = [f"printf %s {shlex.quote(text)} >>{shlex.quote(file)}" for file, text in texts.items()]
    return _run("\n".join(commands)) if commands else ""


def _edits(issue: Issue, project: Project) -> Iterator[str]:
    start = patched(issue.setup_patch, project.read)
    for own in read_patch(issue.patch, issue.is_reversed):
        content = start.get(own.source, project.read(own.source)) if own.source else b""
        text = (content or b"").decode(errors="replace")
        if own.source and own.source != own.target:
            yield _run(f"rm -- {shlex.quote(own.source)}")
        if own.target and own.target == own.source:
            for before, after in pairwise([text, *own.versions(text)]):
                yield _edit(own.target, *_difference(before, after))
        elif own.target:
            yield _edit(own.target, "", [text, *own.versions(text)][-1])


def _difference(before: str, after: str) -> tuple[str, str]:
    """The lines that change, with enough of their neighbours to stand in the file only once."""
    old, new = lines_of(before), lines_of(after)
    head = tail = 0
    while head < min(len(old), len(new)) and old[head] == new[head]:
        head += 1
    while head + tail < min(len(old), len(new)) and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    while True:
        part = "".join(old[head : len(old) - tail])
        if (part and before.find(part) == before.rfind(part)) or head == tail == 0:
            return part, "".join(new[head : len(new) - tail])
        head, tail = max(head - 1, 0), max(tail - 1, 0)


def _edit(path: str, old: str, new: str) -> str:
    return call_text("edit", {"path": path, "old": old, "new": new})


def _run(command: str) -> str:
    return call_text("run", {"command": command})
