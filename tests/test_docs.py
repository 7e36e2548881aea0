"""The manual's Python examples run, and its reference pages are whole."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from toolgym.checks.audit.report import FIXES
from toolgym.checks.contract import CHECKS
from toolgym_trainer import Recipe
from toolgym_trainer.config.recipe import setting_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name != "README.md"))
        for page in PAGES
        if examples(page)
    ],
)
def test_a_pages_examples_run(page, tiny_model, tmp_path, request):
    if page.name in ("sandboxes.md", "repo-tasks.md", "data-analysis.md", "code-tasks.md"):
        request.getfixturevalue("local")
    script = "\n".join(examples(page)).replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model("talker"))
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_tutorial_goes_from_an_empty_folder_to_a_training_step(tiny_model, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    script = "\n".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    # The pack goes into a folder of its own, and not into the environment that runs the tests.
    script = script.replace("pip install", "python -m pip install --target ../site").replace(
        "HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model("talker")
    )
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    (folder := tmp_path / "empty").mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    result = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected in (
        "14 passed",
        "guess_list: 24 of 24",
        "The audit found something.",
        "letters/Count-v0: no findings",
    ):
        assert expected in result.stdout
    assert "format" in json.loads((folder / "runs/letters/metrics.jsonl").read_text())["parts"]


def test_every_check_and_finding_is_explained():
    page = (ROOT / "docs/checking.md").read_text(encoding="utf-8")
    assert [name for name in (*CHECKS, *FIXES) if f"`{name}`" not in page] == []


def test_the_example_task_can_be_won():
    command = [sys.executable, "-m", "toolgym_cli", "play", "reverse:me/Reverse-v0"]
    assert "reward 1" in subprocess.check_output(
        command, cwd=ROOT / "examples", input="desserts\n", text=True
    )


def test_every_setting_is_explained():
    pages = (ROOT / f"docs/{name}.md" for name in ("training", "algorithms", "scaling"))
    page = "".join(each.read_text(encoding="utf-8") for each in pages)
    assert [name for name in setting_names(Recipe) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "module",
    [
        *("toolgym", "toolgym.verifiers", "toolgym_sandboxes", "toolgym_agent", "toolgym_trainer"),
        *(f"toolgym_tasks.{name}" for name in ("math", "code", "repo", "terminal", "sql", "search")),
        "toolgym_trainer.bridges",
    ],
)
def test_every_public_name_is_listed_and_has_a_docstring(module):
    page, found = (ROOT / "docs/api.md").read_text(encoding="utf-8"), importlib.import_module(module)
    assert [name for name in found.__all__ if not (f"{name}`" in page and getattr(found, name).__doc__)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name} links to {name}#{anchor}"


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`(toolgym\w*/[\w/]*(?:\.py)?)`", page)
    assert (len(named) > 12, [name for name in named if not any(ROOT.glob(f"*/{name}"))]) == (True, [])


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert command in (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
