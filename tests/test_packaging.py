"""The built wheel works outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_quick_starts_recipe_runs_from_a_wheel(tiny_model, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    packages = sorted(path.parent.name for path in site.glob("*/py.typed"))
    assert packages == sorted(path.parent.name for path in ROOT.glob("[!.]*/toolgym*/__init__.py"))
    assert not (site / "tests").exists()

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "import toolgym_trainer; print(toolgym_trainer.__file__)").startswith(str(site))
    settings = f"model={tiny_model('llama')}", "steps=1", "eval.tasks=2", "tasks_per_step=1"
    assert json.loads(python("-m", "toolgym_cli", "train", "--out", "run", "--json", *settings))["steps"] == 1
