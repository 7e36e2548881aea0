"""Every install command that the docs or an error message give can be resolved against PyPI."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from toolgym.errors import install_command
from toolgym_cli.trials import PARTS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("cli/**/*.md.in"),
]


def arguments_in(text):
    return {found.strip() for found in re.findall(r"pip install ([^`&#\n]+)", text)}


def commands():
    texts = [page.read_text(encoding="utf-8") for page in PAGES]
    texts += [fix for part in PARTS.values() for fix in (part.to_install, part.to_mend)]
    texts += map(install_command, PROJECT["optional-dependencies"])
    # `-e` installs a user's own task pack, which the tutorial's test does for real.
    return sorted(each for text in texts for each in arguments_in(text) if "-e" not in each.split())


def resolve(arguments, tmp_path):
    """uv reads only the wheels' metadata, where pip would download gigabytes of CUDA libraries."""
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--dry-run",
        "--system-certs",
        "--target",
        tmp_path,
    ]
    environment = os.environ | {"NO_COLOR": "1"}
    return subprocess.run(
        [*command, *shlex.split(arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("arguments", dict.fromkeys(commands()))
def test_an_install_command_resolves(arguments, tmp_path):
    result = resolve(arguments, tmp_path)
    assert (result.returncode, "does not have an extra" in result.stderr) == (0, False), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("end", "extras"), [("oldest", "all"), ("newest", "all,vllm")])
def test_each_end_of_the_supported_range_resolves(end, extras, tmp_path):
    result = resolve(f'-c tests/constraints/{end}.txt ".[{extras}]"', tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_conflict_would_be_noticed(tmp_path):
    result = resolve('-c tests/constraints/oldest.txt ".[vllm]"', tmp_path)
    assert (result.returncode, "torch" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///a/t.whl", "archive_info": {}}, '"toolgym[ray] @ file:///a/t.whl"'),
        (
            {"url": "https://example.test/t.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            '"toolgym[ray] @ git+https://example.test/t.git@abc"',
        ),
        ({"url": "file:///a", "dir_info": {}}, '".[ray]"'),
    ],
)
def test_an_extra_is_added_from_where_toolgym_came(origin, expected, tmp_path, monkeypatch):
    (folder := tmp_path / "toolgym-0.1.0.dist-info").mkdir()
    (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert arguments_in(install_command("ray")) == {expected}


def test_the_oldest_tested_releases_are_the_lower_bounds():
    pins = re.findall(r"(\w+)==(\d+\.\d+)", (ROOT / "tests/constraints/oldest.txt").read_text())
    bounds = {each.partition(",")[0] for each in PROJECT["optional-dependencies"]["train"]}
    assert {f"{name}>={release}" for name, release in pins} <= bounds != set()


def test_nothing_asks_pypi_for_toolgym_itself():
    """It is not there, so the name would find nothing, or somebody else's package."""
    files = [*PAGES, *ROOT.glob("[!.]*/toolgym*/**/*.py")]
    asking = re.compile(r"pip install (-\S+ )*['\"]?toolgym")
    assert [file.name for file in files if asking.search(file.read_text(encoding="utf-8"))] == []
