"""Packages for a sandbox's code: copied from this environment, or installed for the sandbox's own Python."""

import dataclasses

import gymnasium as gym
import pytest

from support import call
from toolgym import InputError
from toolgym_sandboxes import SandboxPool
from toolgym_sandboxes.packages import Interpreter, gather, read_requirements
from toolgym_tasks.sandboxing import read_packages


@pytest.mark.slow
def test_pandas_works_and_other_packages_stay_out_of_sight(backend):
    with gym.make("toolgym/Math-v0", python=True, packages="pandas", sandbox=backend) as env:
        env.reset()
        code = "import pandas, numpy\nint(pandas.Series(numpy.arange(4)).sum())"
        assert env.step(call("python", code=code))[0][0]["content"] == "6"
        assert "No module named 'sqlglot'" in env.step(call("python", code="import sqlglot"))[0][0]["content"]


def test_a_package_s_command_runs_and_its_files_cannot_be_changed(backend):
    with SandboxPool(backend, requirements=["pytest>=8"]) as pool, pool.open() as sandbox:
        assert sandbox.run("pytest --version && python -m pytest --version").stdout.count("pytest") == 2
        assert sandbox.run("echo > /opt/packages/pytest/__init__.py").exit_code


@pytest.mark.slow
def test_pip_gets_what_is_not_installed_and_what_another_python_needs(local):
    with SandboxPool(local, requirements=["iniconfig==1.1.1"]) as pool, pool.open() as sandbox:
        python = Interpreter.of(sandbox)
    assert python.installed["iniconfig"] == "1.1.1"
    other = dataclasses.replace(python, version="3.13.1", abi=".cpython-313-other.so")
    assert [*gather(read_requirements(["markupsafe"]), other).rglob("*.cpython-313-*.so")]


def test_bad_packages_are_named(local):
    with pytest.raises(InputError, match="named as for pip"):
        SandboxPool(local, requirements=["--index-url=x"])
    with pytest.raises(InputError, match="only with python=true"):
        gym.make("toolgym/Math-v0", packages=["numpy"])


def test_a_command_line_s_commas_part_packages_but_not_versions_or_extras():
    assert read_packages("b>=1,<3, a[x,y],c[z]") == ("a[x,y]", "b>=1,<3", "c[z]")
