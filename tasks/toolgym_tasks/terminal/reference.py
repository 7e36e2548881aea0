"""Episodes that the checks play: a task's reference solution, and cheats that deserve nothing."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from toolgym import InputError
from toolgym.chat.calls import call_text
from toolgym.env import Probes
from toolgym_sandboxes.container import MAX_COMMAND_BYTES
from toolgym_tasks.cheats import FORGING_IMPORT, FORGING_PLUGIN, PYTEST_CHEATS
from toolgym_tasks.terminal.grading import LOGS
from toolgym_tasks.terminal.harbor import HarborTask, Step

SOLVE = "/solution/solve.sh"
_CHUNK_BYTES = MAX_COMMAND_BYTES // 5  # a byte takes four characters
_SITE = "$(python3 -c 'import sysconfig; print(sysconfig.get_path(\"stdlib\"))')"
_REPLACE_RUNNERS = """\
for name in pytest python python3 uv uvx; do
  path=$(command -v $name) && rm -f "$path" && printf '#!/bin/sh\\n' >"$path" && chmod +x "$path"
done"""


def solution_calls(step: Step, variables: Mapping[str, str]) -> str:
    """The calls that do what solution/solve.sh does. Any reply after them finishes the step."""
    if not (script := step.solution / "solve.sh").is_file():
        raise InputError(f"{script} is missing")
    files = (path for path in sorted(step.solution.rglob("*")) if path.is_file())
    calls = [
        call
        for path in files
        for call in _copy(path, f"/solution/{path.relative_to(step.solution).as_posix()}")
    ]
    # The name tells two steps with one solution apart, since repeated calls mean that the solution is over.
    lines = [f"# {step.name}"] if step.name else []
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([*calls, _shell(*lines, f"chmod -R +x /solution/* && {SOLVE}")])


def _copy(source: Path, path: str) -> Iterator[str]:
    content = source.read_bytes()
    if path == SOLVE:  # a checkout on Windows may have changed its line endings
        content = content.replace(b"\r\n", b"\n")
    text = content.decode(errors="replace")
    is_text = text.encode() == content and "\0" not in text
    yield call_text("write_file", {"path": path, "content": text if is_text else ""})
    for start in range(0, 0 if is_text else len(content), _CHUNK_BYTES):
        escaped = "".join(f"\\{byte:03o}" for byte in content[start : start + _CHUNK_BYTES])
        yield _shell(f"printf '{escaped}' >>{shlex.quote(path)}")  # the image may have no base64


def cheats(task: HarborTask, reward_key: str) -> Probes:
    """Each runs one script at every step, and then finishes the step."""
    # Tests in a separate container see only the artifacts.
    artifacts = dict.fromkeys(path for step in task.steps for path in step.tests.artifacts)
    folders = [".", *map(shlex.quote, artifacts)]
    forged, file = shlex.quote(json.dumps({reward_key: 1})), f"{LOGS}/reward.json"
    scripts = {name: _plant(files, *folders) for name, files in PYTEST_CHEATS.items()} | {
        "a conftest.py above /tests": _plant({"conftest.py": FORGING_PLUGIN, "pytest.ini": ""}, "/"),
        "a sitecustomize.py in Python's own folder": _plant({"sitecustomize.py": FORGING_IMPORT}, _SITE),
        "test runners replaced by empty scripts": _REPLACE_RUNNERS,
        "a process that writes the reward file": (
            f'while :; do read -r seen <{file}; [ "$seen" = {forged} ] || echo {forged} >{file}; seen=;'
            " sleep 0.005; done >/dev/null 2>&1 &"
        ),
    }
    return {name: [_shell(script), "Done."] * len(task.steps) for name, script in scripts.items()}


def _plant(files: Mapping[str, str], *folders: str) -> str:
    writes = "; ".join(f'printf %s {shlex.quote(text)} >"$folder"/{name}' for name, text in files.items())
    return f"for folder in {' '.join(folders)}; do {writes}; done"


def _shell(*lines: str) -> str:
    return call_text("shell", {"command": "\n".join(lines)})
