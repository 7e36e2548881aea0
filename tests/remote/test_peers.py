"""Starts each suite of peers/ where nothing but loopback exists, since its package may call outside."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PEERS = Path(__file__).with_name("peers")
LOOPBACK_ONLY = Path(__file__).parents[1] / "trainer/cluster/loopback-only"
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "WANDB_MODE": "disabled", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.mark.long
@pytest.mark.parametrize(("name", "package"), [("openenv", "openenv"), ("nemo", "nemo-gym")])
def test_against_the_real_package(name, package, tmp_path):
    missing = pytest.fail if os.environ.get("TOOLGYM_REQUIRE_CLUSTER") else pytest.skip
    if not os.environ.get(variable := f"TOOLGYM_TEST_{name.upper()}"):
        pytest.skip(f"{variable} does not name a Python that has {package}")
    if (probe := subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)).returncode:
        missing(f"cannot make a network namespace: {probe.stderr.strip()}")
    suite = PEERS / f"test_{name}.py"
    command = [LOOPBACK_ONLY, sys.executable, "-m", "pytest", suite, f"--basetemp={tmp_path}"]
    result = subprocess.run(command, env=os.environ | QUIET, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
