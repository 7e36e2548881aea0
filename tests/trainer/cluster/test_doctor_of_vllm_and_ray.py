import json
import os
import subprocess
import sys
from pathlib import Path


def test_every_part_works():
    path = os.pathsep.join([str(Path(os.environ["TOOLGYM_TEST_VLLM"]).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "toolgym_cli", "doctor", "torch", "vllm", "ray", "tinker", "--json"]
    found = json.loads(
        subprocess.run(command, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE).stdout
    )
    assert [each["state"] for each in found.values()] == ["works"] * 4, found
