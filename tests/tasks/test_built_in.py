"""Every built-in task passes conformance and the audit."""

import pytest

from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject
from toolgym.registry import task_specs

FILES = {
    "GSM8K": "gsm8k/test.jsonl",
    "SVAMP": "svamp",
    "MATH500": "math500/test.jsonl",
    "AIME": "aime24/test.jsonl",
    "HumanEval": "humaneval/HumanEval.jsonl.gz",
    "MBPP": "mbpp/sanitized-mbpp.json",
    "APPS": "apps/train",
    "Spider": "spider/dev.json",
    "HotpotQA": "hotpotqa/hotpotqa_train.json",
}
SANDBOXES = {"Code": "local", "HumanEval": "local", "MBPP": "local", "APPS": "local", "Terminal": "docker"}
SANDBOXES["Repo"] = "local"
# test_libraries.py, test_repo_images.py and remote/ check these.
NEED_ARGUMENTS = ("SkyRL", "Verifiers", "SWEBench", "Remote")
MARKS = dict.fromkeys([*SANDBOXES, *FILES], pytest.mark.slow) | {"Terminal": pytest.mark.long}
NAMES = [
    pytest.param(spec.name, marks=MARKS.get(spec.name, ()))
    for spec in task_specs().values()
    if spec.namespace == "toolgym" and spec.name not in NEED_ARGUMENTS
]


@pytest.mark.parametrize("check", checks_of(Subject("")))
@pytest.mark.parametrize("name", NAMES)
def test_a_built_in_task(name, check, request):
    if name in SANDBOXES:
        request.getfixturevalue(SANDBOXES[name])
    if name == "BFCL":
        pytest.importorskip("bfcl_eval")
    kwargs = {"data": request.getfixturevalue("public_data") / FILES[name]} if name in FILES else {}
    checks_of(Subject(f"toolgym/{name}-v0", kwargs))[check]()
