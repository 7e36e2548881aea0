"""A backend in a file of its own serves code tasks and terminal tasks."""

import sys

import gymnasium as gym
import pytest

from toolgym import InputError
from toolgym_sandboxes import Sandbox, SandboxPool
from toolgym_sandboxes.container import ContainerSandbox
from toolgym_sandboxes.interface import default_image, find_backend

TOY = """
import dataclasses, sys, tempfile
from toolgym_sandboxes.backends.docker import DockerBackend
from toolgym_sandboxes.backends.local import spawn
from toolgym_sandboxes.interface import Backend, Container

class Toy(Backend):
    def start(self, spec):
        home = tempfile.TemporaryDirectory()
        command, environment = [sys.executable, *spec.command[1:]], {**spec.environment, "BACKEND": "toy"}
        connection = spawn(command, home.cleanup, env=environment, cwd=home.name)
        return Container(connection, folders=[home.name], confined=False)

class ToyDocker(DockerBackend):
    def start(self, spec):
        return super().start(dataclasses.replace(spec, environment={**spec.environment, "BACKEND": "toy"}))
"""


@pytest.fixture(autouse=True)
def installed_toy(tmp_path, monkeypatch):
    (tmp_path / "toy_sandbox.py").write_text(TOY)
    (metadata := tmp_path / "toy_sandbox-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy-sandbox\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[toolgym.sandboxes]\ntoy = toy_sandbox:Toy\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("toy_sandbox", None)
    find_backend.cache_clear()


@pytest.mark.parametrize("name", ["toy", "toy_sandbox:Toy"])
def test_a_new_backend_grades_code(name, caplog):
    row = {"question": "q", "tests": "assert backend() == 'toy'"}
    with gym.make("toolgym/Code-v0", data=[row], sandbox=name) as env:
        env.reset()
        assert env.step("```python\nimport os\nbackend = lambda: os.environ['BACKEND']\n```")[1] == 1.0
        assert env.unwrapped.sandbox == name
    assert "runs unconfined" in caplog.text


@pytest.mark.slow
def test_a_new_backend_runs_terminal_tasks(docker):
    with gym.make("toolgym/Terminal-v0", sandbox="toy_sandbox:ToyDocker") as env:
        env.reset(options={"index": 0})
        assert env.unwrapped.shell("echo $BACKEND") == "toy"


@pytest.mark.parametrize(
    ("task", "name", "cause"),
    [
        (
            "Code",
            "toi",
            "there is no sandbox toi; choose from auto, docker, kubernetes, local, toy, unconfined",
        ),
        ("Code", "toy_sandbox:Missing", "cannot load the sandbox toy_sandbox:Missing"),
        ("Code", "toy_sandbox:spawn", "not a subclass"),
        ("Terminal", "toy", "an image needs a sandbox such as docker, not toy"),
        ("Terminal", "auto", "such as docker, not auto"),
    ],
)
def test_an_unusable_backend_is_named(task, name, cause):
    with pytest.raises(InputError, match=cause):
        gym.make(f"toolgym/{task}-v0", sandbox=name)


@pytest.fixture(params=["docker", pytest.param("kubernetes", marks=pytest.mark.long)])
def with_images(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["pooled", "container"])
def sandbox(request, with_images):
    if request.param == "pooled":
        with SandboxPool(with_images) as pool, pool.open() as sandbox:
            yield sandbox
    else:
        spec = {"image": default_image(), "memory_mb": 128, "disk_mb": 8, "environment": {}}
        with ContainerSandbox(find_backend(with_images)(), **spec) as sandbox:
            yield sandbox


def test_both_kinds_of_sandbox_have_one_interface(sandbox):
    assert isinstance(sandbox, Sandbox)
    sandbox.put("/tmp/a/words", "b\na\n")
    assert sandbox.run("sort /tmp/a/words > /tmp/sorted; exit 3").exit_code == 3
    assert sandbox.get("/tmp/sorted") == b"a\nb\n"
    assert sandbox.run(["echo", "$HOME; x"]).stdout == "$HOME; x\n"
    assert sandbox.run("sleep 600", timeout=0.3).limit == "time"
    with pytest.raises(FileNotFoundError):
        sandbox.get("/tmp/missing")
    with pytest.raises(InputError, match="timeout must be"):
        sandbox.run("true", timeout=0)
    if isinstance(sandbox, ContainerSandbox):
        with pytest.raises(InputError, match="SandboxPool"):
            sandbox.run_python("pass")
        with pytest.raises(InputError, match="SandboxPool"):
            sandbox.run("cat", stdin="text")
