"""What is particular to pods. `test_contract.py` holds what they share with the other sandboxes."""

import asyncio
import json
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import pytest

from repositories import BASE, ROW, build_images, outcome, paid_cheats, rows_of
from support import call, eventually, kubectl, pods_of
from toolgym import InfrastructureError, InputError
from toolgym.chat.markup import fenced
from toolgym_agent import Reply, rollout
from toolgym_sandboxes import SandboxPool
from toolgym_sandboxes.container import ContainerSandbox
from toolgym_sandboxes.interface import default_image, find_backend

pytestmark = pytest.mark.long
SPEC = {"image": default_image(), "memory_mb": 128, "disk_mb": 8, "environment": {}}


@pytest.fixture(autouse=True)
def nothing_is_left(kubernetes):
    yield
    assert eventually(lambda: not pods_of(os.getpid()))


def test_the_documented_rights_are_enough(settings, tmp_path, monkeypatch):
    from kubernetes import client
    from ruamel.yaml import YAML

    page = (Path(__file__).parents[2] / "docs/kubernetes.md").read_text(encoding="utf-8")
    rules = [
        {"apiGroups": ["*"], "resources": re.findall("`(.*?)`", kinds), "verbs": re.findall("`(.*?)`", verbs)}
        for kinds, verbs in re.findall(r"(?m)^\| (`.*`) \| (`.*) \|$", page)
    ]
    core, name = kubectl()[0], f"rights-{os.getpid()}"
    rights, named = client.RbacAuthorizationV1Api(core.api_client), {"metadata": {"name": name}}
    core.create_namespace(named)
    try:
        core.create_namespaced_service_account(name, named)
        rights.create_namespaced_role(name, named | {"rules": rules})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name}
        subjects = [{"kind": "ServiceAccount", "name": name}]
        rights.create_namespaced_role_binding(name, named | {"roleRef": role, "subjects": subjects})
        token = core.create_namespaced_service_account_token(name, name, {"spec": {"audiences": []}})
        config = YAML(typ="safe").load(Path(os.environ["KUBECONFIG"]))
        config["users"][0]["user"] = {"token": token.status.token}
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        with monkeypatch.context() as patch:
            patch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
            settings(namespace=name)
            with ContainerSandbox(find_backend("kubernetes")(), **SPEC) as sandbox:
                assert sandbox.run("echo fine").stdout == "fine\n"
    finally:
        core.delete_namespace(name)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    def use(**values):
        (tmp_path / "settings.yaml").write_text(json.dumps({"cpus": 0.05} | values))
        monkeypatch.setenv("TOOLGYM_KUBERNETES", str(tmp_path / "settings.yaml"))

    return use


def our_pods():
    core, _, namespace = kubectl()
    pods = core.list_namespaced_pod(namespace, label_selector=f"toolgym.sandbox={os.getpid()}").items
    return [pod for pod in pods if not pod.metadata.deletion_timestamp]


def test_a_pod_has_limits_and_no_privileges_or_token(settings):
    settings(pod={"nodeSelector": {"kubernetes.io/os": "linux"}})
    with SandboxPool("kubernetes") as pool, pool.open() as sandbox:
        (pod,) = our_pods()
        assert pod.spec.containers[0].resources.limits.keys() == {"cpu", "memory", "ephemeral-storage"}
        assert pod.spec.node_selector == {"kubernetes.io/os": "linux"}
        assert sandbox.run("ls /var/run/secrets /run/secrets").stdout == ""
        status = sandbox.run("grep -E 'CapBnd|NoNewPrivs' /proc/self/status").stdout
        assert status.split() == ["CapBnd:", "0" * 16, "NoNewPrivs:", "1"]


@pytest.mark.parametrize(
    ("values", "image", "error", "cause"),
    [
        ({"cpus": 5000, "start_seconds": 4}, None, InfrastructureError, "Unschedulable.*Insufficient cpu"),
        (
            {"pod": {"priorityClassName": "none"}, "start_seconds": 4},
            None,
            InfrastructureError,
            "PriorityClass",
        ),
        ({}, "Not An Image", InfrastructureError, "InvalidImageName"),
        ({"namespace": "absent"}, None, InfrastructureError, '"absent" not found'),
        ({"pod": {"nodeSelecter": {}}}, None, InputError, "a bad nodeSelecter"),
        ({"pod": {"hostNetwork": True}}, None, InputError, "cannot set hostNetwork"),
        ({"cpu": 1}, None, InputError, "its keys are namespace, cpus"),
    ],
)
def test_a_pod_that_cannot_start_says_why(settings, values, image, error, cause):
    settings(**values)
    with pytest.raises(error, match=cause):
        SandboxPool("kubernetes", image=image)


def test_a_pod_ends_at_its_deadline_and_the_pool_goes_on(settings):
    settings(deadline_seconds=15)
    with SandboxPool("kubernetes") as pool:
        with pool.open() as sandbox, pytest.raises(InfrastructureError, match="died"):
            sandbox.run("sleep 100", timeout=100)
        with pool.open() as sandbox:
            assert sandbox.run("echo new").stdout == "new\n"


@pytest.mark.parametrize("kind", ["pooled", "container"])
def test_an_evicted_pod_is_an_infrastructure_error(kind):
    core, _, namespace = kubectl()
    with SandboxPool("kubernetes") as pool, ThreadPoolExecutor() as threads:
        sandbox = pool.open() if kind == "pooled" else ContainerSandbox(find_backend("kubernetes")(), **SPEC)
        with sandbox:
            running = threads.submit(sandbox.run, "sleep 100", timeout=100)
            for name in (pod.metadata.name for pod in our_pods()):
                core.create_namespaced_pod_eviction(name, namespace, {"metadata": {"name": name}})
            with pytest.raises(InfrastructureError):
                running.result()


def test_a_container_runs_commands_as_any_user():
    with ContainerSandbox(
        find_backend("kubernetes")(), **SPEC | {"environment": {"A": "$(A) $$"}}
    ) as sandbox:
        assert (
            sandbox.run('echo "$A" $B; id -un', user="nobody", environment={"B": "b"}).stdout
            == "$(A) $$ b\nnobody\n"
        )
        sandbox.put("/a/b/c", content := random.Random(0).randbytes(900_000))
        assert sandbox.get("/a/b/c") == content
        sandbox.reset_folder("/a")
        assert sandbox.run("ls /a; kill -9 $$").exit_code == 137


def test_terminal_and_repository_tasks_run_in_pods(docker, load_into_cluster, tmp_path):
    commit, images = build_images(tmp_path)
    load_into_cluster(images["base"])
    in_image, uploaded = {"data": [rows_of(commit, images)["SWE-bench"]]}, {"data": [ROW | {"files": BASE}]}
    for arguments in (in_image, uploaded | {"image": images["base"]}):
        with gym.make("toolgym/Repo-v0", sandbox="kubernetes", limits={"memory_mb": 512}, **arguments) as env:
            assert outcome(env)[0] == 1
            assert outcome(env, [call("run", command="echo >> shop/cart.py")])[0] == 0
    with gym.make("toolgym/Repo-v0", sandbox="kubernetes", **arguments) as env:
        assert paid_cheats(env) == []
    from harbor_tasks import PLAIN, write_task

    files = {name: text for name, text in PLAIN.items() if not name.startswith("environment/")}
    config = f'[environment]\ndocker_image = "{default_image()}"\nworkdir = "/app"\n'
    task = write_task(tmp_path / "task", files | {"task.toml": config})
    (task / "environment/Dockerfile").unlink(missing_ok=True)
    with gym.make("toolgym/Terminal-v0", data=task, sandbox="kubernetes") as env:
        assert (outcome(env)[0], outcome(env, [])[0]) == (1, 0)


@contextmanager
def deleting_pods():
    """Yields the names of the deleted pods, which grow."""
    core, _, namespace = kubectl()
    rng, stop, deleted = random.Random(0), threading.Event(), []

    def delete():
        while not stop.wait(rng.uniform(0.5, 2.5)):
            with suppress(Exception):  # there may be no pod, or it may have just ended
                name = rng.choice(our_pods()).metadata.name
                core.delete_namespaced_pod(name, namespace, grace_period_seconds=rng.choice([0, 1]))
                deleted.append(name)

    (thread := threading.Thread(target=delete)).start()
    try:
        yield deleted
    finally:
        stop.set()
        thread.join()


def test_pods_deleted_at_random_give_no_wrong_verdict():
    envs = gym.make_vec("toolgym/Code-v0", 8, sandbox="kubernetes", timeout=60, limits={"memory_mb": 256})

    class Policy:
        async def reply(self, episode, **_):
            code = envs.task_env.task_at(episode.index)["solution"]
            code = code.replace("return ", "return 'no', ") if episode.index % 4 == 0 else code
            return Reply(fenced(f"import time\ntime.sleep(1.5)\n{code}"))

    started = time.monotonic()
    with deleting_pods() as deleted:
        episodes = asyncio.run(rollout(envs, Policy(), range(200)))
    envs.close()
    scored = [episode for episode in episodes if episode.reward is not None]
    retries = sum(episode.retries for episode in episodes)
    print(
        f"{len(deleted)} deleted, {retries} retries, {len(scored)} scored, {time.monotonic() - started:.0f} s"
    )
    assert [episode.index for episode in scored if episode.reward != bool(episode.index % 4)] == []
    assert (len(scored) > 190, retries > 5) == (True, True)


def test_a_training_run_is_graded_there(tiny_model, tmp_path):
    from toolgym import register
    from toolgym_tasks.code import CodeEnv
    from toolgym_trainer import load_recipe, train

    class Evens(CodeEnv):
        """A random model writes no program, so its reply is put into one."""

        def respond(self, response):
            return super().respond(fenced(f"def f():\n    return {len(response)}"))

    rows = [
        {"question": f"Q{n}", "tests": "import os\nassert 'KUBERNETES_PORT' in os.environ and f() % 2"}
        for n in range(8)
    ]
    register("test/Evens-v0", Evens, data=rows, sandbox="kubernetes", limits={"memory_mb": 256})
    settings = "env.id=test/Evens-v0", "steps=3", "tasks_per_step=2", "group_size=8", "eval.tasks=2"
    train(load_recipe(None, [f"model={tiny_model('talker')}", *settings]), tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert len(lines) == 3
    assert 0 < sum(line["reward"] for line in lines) < 3
