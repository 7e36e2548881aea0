import os
import subprocess
import sys
import warnings

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

import harbor_tasks
from harbor_tasks import BASE, CHECK, shell, use
from support import containers_of, eventually
from toolgym import InfrastructureError, InputError
from toolgym_sandboxes.backends.docker import engine

pytestmark = pytest.mark.slow

make = harbor_tasks.make


@pytest.mark.parametrize("index", range(3))
def test_a_shipped_task_pays_its_solution_and_not_idleness(docker, index):
    env, before = gym.make("toolgym/Terminal-v0"), containers_of(os.getpid())
    env.reset(options={"index": index})
    env.step(env.unwrapped.solution())
    assert env.step("Done.")[1:3] == (1.0, True)
    env.reset(options={"index": index})
    assert env.step("Done.")[1:3] == (0.0, True)
    assert containers_of(os.getpid()) == before


def test_check_env(docker, make):
    with warnings.catch_warnings(action="error"):
        check_env(make().unwrapped)


def test_the_tools_act_as_the_tasks_user(docker, make):
    env = make('[agent]\nuser = "nobody"\n[environment]\nworkdir = "/tmp"\nenv = {GREETING = "hi"}')
    text = "it's $(é) `x` %s \\n\n" * 4000 + "end"
    assert shell(env, "id -un; pwd; echo $GREETING >&2; exit 3") == "nobody\n/tmp\nhi\n[exit status 3]"
    use(env, "write_file", path="a b/$c", content=text)
    assert use(env, "edit_file", path="a b/$c", old="end", new="END") == "Edited."
    assert shell(env, "tail -c 5 'a b/$c'; wc -c < 'a b/$c'") == f"n\nEND{len(text.encode())}"
    assert "4000 times" in use(env, "edit_file", path="a b/$c", old="%s", new="")
    assert "Permission denied" in use(env, "write_file", path="/app/out", content="right")
    assert "No such file" in use(env, "read_file", path="missing")


def test_an_image_needs_only_a_shell(docker, make):
    swap = "import shutil; shutil.rmtree('/usr/bin'); shutil.move('/kept', '/usr/bin')"
    image = f'{BASE}RUN mkdir /kept && cp /bin/dash /kept/sh\nRUN ["python3", "-c", "{swap}"]\n'
    test = "#!/bin/sh\nread -r word < /app/out; [ $word = right ] && echo 1 > /logs/verifier/reward.txt\n"
    env = make(files={"environment/Dockerfile": image, "tests/test.sh": test})
    assert "not found" in shell(env, "ls")
    use(env, "write_file", path="out", content="wrong\n")
    use(env, "edit_file", path="out", old="wrong", new="right")
    assert env.step("Done.")[1] == 1.0


def test_limits_stop_a_command_and_not_the_episode(docker, make):
    env = make("[environment]\nmemory = '64M'", command_timeout=2)
    assert shell(env, "echo started; sleep 600") == "[stopped after 2 s]\nstarted"
    assert shell(env, "grep -l 'slee[p]' /proc/*/cmdline") == "[exit status 1]"
    assert "exit status 137" in shell(env, "python3 -c 'x = b\"x\" * 2**28'")
    assert shell(env, "head -c 3000000 /dev/zero | tr '\\0' x").startswith("[stopped for too much output]")
    assert shell(env, "yes").startswith("[stopped for too much output]\ny\ny")
    assert shell(env, "kill -9 -1; kill -9 1; echo > /proc/1/fd/0").endswith("]")
    assert "eth" not in shell(env, "cat /proc/net/dev")
    shell(env, "echo right > out")
    assert env.step("Done.")[1] == 1.0


def test_a_missing_user_or_a_failing_entrypoint_is_never_a_reward(docker, make):
    for config, lines, cause in [
        ('[agent]\nuser = "nosuch"', "", "agent.user nosuch"),
        ("", 'ENTRYPOINT ["false"]', "ENTRYPOINT"),
    ]:
        with pytest.raises(InputError, match=cause):
            make(config, {"environment/Dockerfile": BASE + lines}).step("Done.")


def test_the_entrypoint_and_the_solution_run_as_in_harbor(docker, make):
    entrypoint = """ENTRYPOINT ["sh", "-c", "chmod 777 /app; exec \\"$@\\"", "--"]"""
    solve = "#!/usr/bin/env python3\nimport shutil; shutil.copy(__file__.replace('solve.sh', 'word'), 'out')"
    files = {
        "environment/Dockerfile": BASE + entrypoint,
        "solution/solve.sh": solve,
        "solution/word": "right",
    }
    env = make('[agent]\nuser = "nobody"', files)
    env.step(env.unwrapped.solution())
    assert env.step("Done.")[1] == 1.0


def test_an_agent_that_is_not_root_cannot_write_the_reward(docker, make):
    env = make('[agent]\nuser = "nobody"')
    shell(env, "(while :; do echo 1000 > /logs/verifier/reward.json; done) 2>/dev/null &")
    assert env.step("Done.")[1] == 0.0


def test_what_the_agent_deleted_stays_deleted_for_a_separate_verifier(docker, make):
    files = {
        "environment/Dockerfile": BASE + "RUN touch junk",
        "tests/test.sh": "ls /app | wc -l > /logs/verifier/reward.txt",
    }
    env = make('artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"', files)
    shell(env, "rm junk")
    assert env.step("Done.")[1] == 0.0


def test_the_agents_time_runs_out(docker, make):
    env = make("[agent]\ntimeout_sec = 0.5")
    shell(env, "sleep 5")
    assert "time is used up" in shell(env, "echo right > out")


def test_tests_arrive_last_and_what_was_planted_goes(docker, make):
    test = CHECK + "[ -e /tests/planted ] && echo 1 > /logs/verifier/reward.txt\n"
    env = make(files={"tests/test.sh": test})
    assert "No such file" in shell(env, "ls /tests")
    shell(
        env,
        "mkdir -p /tests /logs/verifier; touch /tests/planted; echo 1 > /logs/verifier/reward.json; cp "
        "/bin/true /bin/rm",
    )
    assert env.step("Done.")[1] == 0.0


def test_a_separate_verifier_sees_only_the_artifacts(docker, make):
    forge = (
        "(while :; do echo 1 > /logs/verifier/reward.json; done) 2>/dev/null & echo 'echo right' > /bin/cat"
    )
    env = make('artifacts = ["/app/out"]\n[verifier]\nenvironment_mode = "separate"')
    for command, reward in [(forge, 0.0), ("ln -s /etc/passwd out", 0.0), ("echo right > out", 1.0)]:
        env.reset()
        shell(env, command)
        assert env.step("Done.")[1] == reward


@pytest.mark.parametrize(
    ("written", "reward"), [('{"reward": 0.5, "style": 1}', 0.5), ('{"accuracy": 0.25}', 0.25)]
)
def test_json_comes_before_text(docker, make, written, reward):
    assert (
        make(files={"tests/test.sh": f"{CHECK}echo '{written}' > /logs/verifier/reward.json; exit 1"}).step(
            "Done."
        )[1]
        == reward
    )


@pytest.mark.parametrize("script", ["true", "echo nan > /logs/verifier/reward.txt", "sleep 60"])
def test_tests_that_give_no_reward_are_an_error(docker, make, script):
    with pytest.raises(InfrastructureError, match="give no reward"):
        make("[verifier]\ntimeout_sec = 1", {"tests/test.sh": script}).step("Done.")


@pytest.mark.parametrize("damage", ["rm /bin/sh", "rm -r /app", "mkfifo out", "rm -r /logs; touch /logs"])
def test_an_agent_that_breaks_the_tests_is_scored(docker, make, damage):
    env = make("[verifier]\ntimeout_sec = 3")
    shell(env, damage)
    assert env.step("Done.")[1] == 0.0


def test_a_container_killed_from_outside_is_an_error(docker, make):
    env, before = make(), set(containers_of(os.getpid()))
    shell(env, "true")
    (container,) = set(containers_of(os.getpid())) - before
    engine().kill(container)
    with pytest.raises(InfrastructureError):
        shell(env, "true")


def test_no_container_outlives_a_killed_parent(docker):
    program = (
        "import gymnasium, toolgym; env = gymnasium.make('toolgym/Terminal-v0').unwrapped; env.reset();"
        "env.shell('sleep 600 &'); print(flush=True); env.shell('sleep 600')"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert containers_of(parent.pid)
        parent.kill()
    assert eventually(lambda: not containers_of(parent.pid))


def test_the_users_variables_need_leave(docker, make, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    config = '[environment]\nenv = {KEY = "${TOKEN:-none}"}'
    assert [shell(make(config, **settings), "echo $KEY") for settings in ({}, {"pass_env": ["TOKEN"]})] == [
        "none",
        "secret",
    ]


def test_harbors_own_template_loads(docker, make):
    config = 'version = "1.0"\n[metadata]\ntags = []\n[environment]\nstorage = "10G"\ngpus = 0\n'
    config += "mcp_servers = []\nallow_internet = true"
    env = make("\ufeff" + config, {"instruction.md": "<!-- A canary string -->\r\n\r\nDo it."}, network=False)
    assert env.reset()[0][0]["content"].startswith("Do it.")


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ("[environment]\ngpus = 1", {}, "environment.gpus is not supported"),
        ("[[steps]]\nname = 'a'", {}, "steps/a/instruction.md is missing"),
        ("[environment]\nnetwork_mode = 'allowlist'", {}, "environment.network_mode cannot be 'allowlist'"),
        ("[environment]\nallow_internet = true", {}, "network=true"),
        ('[verifier]\nenv = {KEY = "${TOKEN}"}', {}, r"pass_env=\[TOKEN\]"),
        ("[agent", {}, "not valid TOML"),
        ("", {"tests/docker-compose.yaml": ""}, "docker-compose.yaml is not supported"),
        ("", {"environment/Dockerfile": None}, "neither environment/Dockerfile"),
        ("", {"tests/test.sh": None}, "test.sh is missing"),
        ("", {"tests/test.sh": "true\r\n"}, "Windows line endings"),
        ("", {"instruction.md": "\n"}, "instruction.md is empty"),
        ("", {"task.toml": None}, "holds no Harbor task"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, config, files, cause):
    with pytest.raises(InputError, match=cause):
        make(config, files)


def test_an_unsupported_task_in_a_folder_costs_only_itself(docker, tmp_path, caplog):
    for number in range(10):
        (folder := tmp_path / str(number) / "tests").mkdir(parents=True)
        (folder / "test.sh").write_text(CHECK)
        (folder.parent / "instruction.md").write_text(f"Task {number}")
        (folder.parent / "task.toml").write_text(
            '[environment]\ndocker_image = "any"\n' + "gpus = 1" * (number == 4)
        )
    env = gym.make("toolgym/Terminal-v0", data=tmp_path).unwrapped
    assert (env.task_at(5)["question"], [*env.usable_indices([3, 4, 5])]) == ("Task 5", [3, 5])
    assert "gpus is not supported" in caplog.text


def test_tests_that_are_killed_once_are_run_again(docker, make):
    script = (
        "#!/bin/sh\n[ -e /tmp/once ] || { : > /tmp/once; kill -9 $$; }\necho 1 > /logs/verifier/reward.txt\n"
    )
    assert make(files={"tests/test.sh": script}).step("Done.")[1] == 1
