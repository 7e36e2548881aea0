"""Comparisons with Harbor's own command and parser. `TOOLGYM_TEST_HARBOR` names a Python that has Harbor."""

import json
import os
import subprocess
from pathlib import Path

import gymnasium as gym
import pytest

from harbor_tasks import BASE, FEATURES, add_pytest, finish, write_task
from toolgym_tasks.terminal.harbor import load_tasks

pytestmark = pytest.mark.long

PARSE = """
import json, sys
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_effective_verifier_env_config as separate

task = Task(sys.argv[1])
steps = [
    [task.step_instruction(step.name) if step else task.instruction, bool(separate(task.config, step))]
    for step in task.config.steps or [None]
]
print(json.dumps([task.config.model_dump(mode="json"), steps]))
"""
OLDER = """
version = "1.0"
artifacts = ["/app", {source = "/data", destination = "kept"}]
multi_step_reward_strategy = "final"
agent = {user = 1000, timeout_sec = 5}
verifier = {user = "root", env = {A = "${A:-b}"}, environment = {cpus = 0.5, allow_internet = true}}
environment = {memory = "1.5G", storage = "2048K", allow_internet = false, skills_dir = "/skills"}
"""
TASKS = FEATURES | {"older": {"task.toml": OLDER, "instruction.md": "# canary\n<!-- CANARY -->\n\nDo it.\n"}}
# In Harbor these are unlimited by default.
OUR_DEFAULTS = {"cpus": 1, "memory_mb": 2048, "storage_mb": 10_240, "multi_step_reward_strategy": "mean"}


@pytest.fixture(scope="module")
def harbor():
    if not (python := os.environ.get("TOOLGYM_TEST_HARBOR")):
        pytest.skip("TOOLGYM_TEST_HARBOR does not name a Python that has Harbor")
    environment = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return lambda *words: subprocess.check_output([python, *words], env=environment, input=b"")


def differences(ours, theirs, place=""):
    """Yield each of our settings for which Harbor has another value."""
    if isinstance(ours, list) and len(ours) == len(theirs := theirs or []):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if not isinstance(ours, dict):
        if ours != theirs and not (place.endswith(".user") and ours == str(theirs)):
            yield place, ours, theirs
        return
    if "allow_internet" in ours:
        is_offline = ours.pop("allow_internet") is False
        ours["network_mode"] = ours["network_mode"] or ("no-network" if is_offline else "public")
    for name, value in ours.items():
        other = (theirs or {}).get(name)
        if other is not None or name not in OUR_DEFAULTS or value != OUR_DEFAULTS[name]:
            yield from differences(value, other, f"{place}.{name}")


def assert_same_reading(harbor, folder):
    config, steps = json.loads(harbor("-W", "ignore", "-c", PARSE, folder))
    task = load_tasks(folder, lambda task: None)[0]["harbor"]
    ours = task.config.model_dump(exclude={"schema_version", "version", "task", "metadata"})
    assert [*differences(ours, config)] == []
    assert [(step.instruction, bool(step.tests.environment)) for step in task.steps] == [
        (instruction.strip(), is_separate) for instruction, is_separate in steps
    ]


@pytest.mark.parametrize("name", TASKS)
def test_both_parsers_read_the_same(harbor, tmp_path, name):
    assert_same_reading(harbor, write_task(tmp_path, TASKS[name]))


@pytest.mark.parametrize("options", [[], ["--steps", "2"], ["--include-canary-strings"]])
def test_a_task_from_harbor_init_pays_its_reference(harbor, docker, tmp_path, options):
    """Only what an author must write is filled in, and the images are local."""
    command = Path(os.environ["TOOLGYM_TEST_HARBOR"]).with_name("harbor")
    harbor(command, "init", "--task", "org/task", "--output-dir", tmp_path, *options)
    folder = tmp_path / "task"

    def append(pattern, text):
        for path in folder.rglob(pattern):
            path.write_text(f"{path.read_text()}\n{text}\n")

    append("instruction.md", "Make the file /logs/artifacts/out.")
    append("solve.sh", "touch /logs/artifacts/out")
    append("test_outputs.py", "    open('/logs/artifacts/out').close()")
    (folder / "environment/Dockerfile").write_text(BASE)
    for path in folder.rglob("tests/Dockerfile"):
        (path.parent / "pytest").write_text('#!/bin/sh\nshift 2 # --ctrf FILE\nexec python3 -m pytest "$@"\n')
        path.write_text(f"{BASE}{add_pytest(path.parent)}COPY . /tests/\nRUN install /tests/pytest /usr/bin")
    assert_same_reading(harbor, folder)
    with gym.make("toolgym/Terminal-v0", data=folder, network=False) as env:
        env.reset()
        assert finish(env, solves=True)[0] == 1
        env.reset()
        assert finish(env)[0] == 0
