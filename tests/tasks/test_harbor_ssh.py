"""`DOCKER_HOST=ssh://`, through a real SSH server that has no port: the client starts it as its proxy."""

import getpass
import os
import shutil
import subprocess
import sys

import pytest

from harbor_tasks import FEATURES, write_task
from support import eventually, processes_with
from toolgym import InfrastructureError
from toolgym_sandboxes.backends.docker import engine

pytestmark = pytest.mark.slow

# It holds more connections open than the ten sessions that sshd allows.
PROGRAM = """
import sys, gymnasium, toolgym
envs = [gymnasium.make("toolgym/Terminal-v0", data=sys.argv[1]) for _ in range(12)]
for env in envs:
    env.reset()
    env.step(env.unwrapped.solution())
print(sum(env.step("Done.")[1] for env in envs))
"""


@pytest.fixture
def socket_path(docker, tmp_path, monkeypatch):
    """Makes `ssh engine-host` reach this machine. Returns the path of the engine's socket."""
    server, client = shutil.which("sshd"), shutil.which("ssh")
    if not (server and client):
        pytest.skip("sshd or ssh is not installed")
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not host.startswith("unix://"):
        pytest.skip("the engine is not on this machine")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "server").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n"
        f"SetEnv DOCKER_HOST={host} PATH={os.environ['PATH']}\n"
    )
    checked = subprocess.run([server, "-t", "-f", tmp_path / "server"], capture_output=True, check=False)
    if checked.returncode:
        pytest.skip(f"sshd cannot start: {checked.stderr.decode().strip()}")
    (tmp_path / "client").write_text(
        f"ProxyCommand {server} -i -f {tmp_path}/server\nIdentityFile {key}\nIdentityAgent none\n"
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n"
    )
    (wrapper := tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {client} -F {tmp_path}/client "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return host.removeprefix("unix://")


@pytest.mark.parametrize("names_socket", [pytest.param(True, marks=pytest.mark.long), False])
def test_tasks_run_through_ssh_and_leave_no_tunnel(socket_path, tmp_path, names_socket):
    if not (names_socket or shutil.which("docker")):
        pytest.skip("there is no docker command to name the socket")
    host = f"ssh://{getpass.getuser()}@engine-host{socket_path * names_socket}"
    command = [sys.executable, "-c", PROGRAM, write_task(tmp_path / "task", FEATURES["plain"])]
    assert subprocess.check_output(command, env=os.environ | {"DOCKER_HOST": host}) == b"12.0\n"
    assert eventually(lambda: not processes_with(f"{tmp_path}/client"))


def test_a_refused_login_is_named(socket_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"ssh://nosuch@engine-host{socket_path}")
    with pytest.raises(InfrastructureError, match=r"answer at ssh://nosuch@engine-host.*Permission denied"):
        engine()
