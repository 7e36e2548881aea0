"""Harbor's features, on a real Docker engine."""

import json
import os

import gymnasium as gym
import pytest

import harbor_tasks
from harbor_tasks import (
    BASE,
    CHECK,
    COMPOSE,
    FEATURES,
    IMAGE,
    SERVER,
    THREE_STEPS,
    WITH_COUNTER,
    add_pytest,
    finish,
    paying,
    shell,
    step,
    use,
    write_task,
)
from support import containers_of
from toolgym import InfrastructureError, InputError, audit
from toolgym.errors import BadRowError
from toolgym_sandboxes.backends.docker import engine
from toolgym_sandboxes.backends.docker.images import has_buildkit
from toolgym_tasks.cheats import PYTEST_CHEATS

pytestmark = pytest.mark.slow
make = harbor_tasks.make

# It asks a name server on the container's own loopback, where none listens.
LOOK_UP = "{ echo nameserver 127.0.0.1 > /etc/resolv.conf; getent hosts packages.invalid; }"


def require_builder(feature):
    if feature in ("chmod", "heredoc", "lenient copy") and not has_buildkit():
        pytest.skip("there is no docker command that can use BuildKit")
    if feature == "heredoc" and int(engine().version()["Version"].partition(".")[0]) < 23:
        pytest.skip("heredocs need Docker 23")


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_pays_its_reference_and_not_idleness(docker, make, feature):
    require_builder(feature)
    before = containers_of(os.getpid())
    env = make(files=FEATURES[feature])
    assert finish(env, solves=True)[0] == 1
    env.reset()
    assert finish(env)[0] == 0
    assert containers_of(os.getpid()) == before


def test_a_failed_buildkit_build_shows_its_output(docker, make):
    require_builder("chmod")
    dockerfile = FEATURES["chmod"]["environment/Dockerfile"] + "RUN echo no such $((6 * 7)); false"
    with pytest.raises(InfrastructureError, match=r"(?s)BuildKit.*no such 42"):
        shell(make(files=FEATURES["chmod"] | {"environment/Dockerfile": dockerfile}), "true")


def test_a_failed_command_is_not_built_twice(docker, make):
    with pytest.raises(InfrastructureError, match=r"environment: The command .* non-zero code: 3$"):
        shell(make(files={"environment/Dockerfile": BASE + "RUN exit 3"}), "true")


def test_buildkit_without_the_docker_command_is_named(docker, make, monkeypatch):
    env = make(files={"environment/Dockerfile": BASE + "RUN --mount=type=tmpfs,target=/mnt true"})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InfrastructureError, match="needs BuildKit: install the docker command"):
        shell(env, "true")


@pytest.mark.parametrize("network", [None, False])
def test_tests_that_miss_the_network_are_never_scored(docker, make, network):
    env = make(files={"tests/test.sh": paying(f"{LOOK_UP} && [ -e out ]")}, network=network)
    with pytest.raises(InfrastructureError, match=r"use the network.*set network=true"):
        finish(env, solves=True)


def test_a_packet_with_no_route_counts_as_missing_the_network(docker, make):
    """The kernel's counter is played by a file, so that the test addresses nothing outside its container."""
    counters = "printf 'Ip: InReceives OutNoRoutes\\nIp: 0 %s\\n' $(wc -l < /app/tries)"
    cat = f'#!/bin/sh\ncase $(readlink /proc/$$/fd/0) in */snmp) {counters};; *) exec /cat "$@";; esac\n'
    files = {
        "environment/Dockerfile": f"{BASE}COPY cat .\nRUN touch tries; mv /bin/cat /cat; install cat /bin",
        "environment/cat": cat,
        "tests/test.sh": paying("echo >> tries; false"),
    }
    with pytest.raises(InfrastructureError, match="use the network"):
        finish(make(files=files))


def test_tests_that_stop_for_want_of_the_network_say_so(docker, make):
    with pytest.raises(InfrastructureError, match="They need network=true"):
        finish(make(files={"tests/test.sh": f"set -e\n{LOOK_UP}\n{CHECK}"}))


def test_tests_that_pass_without_the_network_are_scored(docker, make):
    env = make(files={"tests/test.sh": f"{LOOK_UP}\n{CHECK}"})
    assert finish(env)[0] == 0
    env.reset()
    assert finish(env, solves=True)[0] == 1


def test_a_task_that_forbids_the_network_is_scored_without_it(docker, make):
    env = make('[environment]\nnetwork_mode = "no-network"', {"tests/test.sh": paying(LOOK_UP)})
    assert finish(env)[0] == 0


def test_the_agent_cannot_escape_a_zero_by_trying_the_network(docker, make):
    env = make(files={"tests/test.sh": paying("sh program"), "solution/solve.sh": None})
    use(env, "write_file", path="program", content=LOOK_UP)
    assert finish(env)[0] == 0


def writing(rewards):
    return {"tests/test.sh": f"echo '{json.dumps(rewards)}' > /logs/verifier/reward.json"}


@pytest.mark.parametrize(
    ("rewards", "settings", "reward", "parts"),
    [
        ({"reward": 0.5, "lines": 7, "note": "text"}, {}, 0.5, {"lines": 7}),
        ({"right": 1, "fast": 0.5}, {}, 0.75, {"right": 1, "fast": 0.5}),
        ({"right": 1, "lines": 7}, {"reward_key": "right"}, 1, {"right": 1, "lines": 7}),
        ({"reward": 0.25}, {"reward_key": "right"}, 0.25, {}),
    ],
)
def test_named_rewards_become_parts(docker, make, rewards, settings, reward, parts):
    earned, info = finish(make(files=writing(rewards), **settings))
    assert (earned, info.get("parts", {})) == (reward, parts)


@pytest.mark.parametrize(
    ("rewards", "settings", "cause"),
    [
        ({"right": 1, "lines": 7}, {}, r"set reward_key to one of \['right', 'lines'\]"),
        ({"right": 1, "fast": 1}, {"reward_key": "rihgt"}, "wrote no 'rihgt'"),
        ({"right": 1, "fast": "yes"}, {}, "neither a number"),
        ({"reward": float("inf"), "fast": 1}, {}, "neither a number"),
        ({}, {}, "neither a number"),
    ],
)
def test_rewards_with_no_clear_score_are_an_error(docker, make, rewards, settings, cause):
    with pytest.raises(InfrastructureError, match=cause):
        finish(make(files=writing(rewards), **settings))


def test_a_solution_with_windows_line_endings_runs(docker, make):
    assert finish(make(files={"solution/solve.sh": "#!/bin/sh\r\necho right > out\r\n"}), solves=True)[0] == 1


def test_an_ignore_file_is_not_passed_over_in_silence(docker, make, caplog):
    make(files={"tests/.harborignore": "*.log"})
    assert ".harborignore, which is not read" in caplog.text


def test_a_failing_healthcheck_is_never_a_reward(docker, make):
    env = make('[environment.healthcheck]\ncommand = "echo down; false"\ninterval_sec = 0')
    before = containers_of(os.getpid())
    with pytest.raises(InfrastructureError, match="healthcheck failed with status 1: down"):
        shell(env, "true")
    assert containers_of(os.getpid()) == before


def test_a_task_that_cannot_start_is_a_bad_row_and_no_tool_result(docker, make):
    with pytest.raises(BadRowError, match=r"agent\.user nosuch"):
        shell(make('[agent]\nuser = "nosuch"', max_turns=1), "true")


def test_a_step_shows_its_instruction_and_hides_the_last_tests(docker, make):
    env = make(files=THREE_STEPS)
    assert env.reset()[0][0]["content"].startswith("Do the first part.")
    (message,), reward, is_over, *_ = env.step("Done.")
    assert (message["content"].startswith("Do the second part."), reward, is_over) == (True, 0, False)
    assert shell(env, "find /tests /logs/verifier -type f | wc -l") == "0"


@pytest.mark.parametrize(
    ("before", "after", "made", "reward"),
    [
        ("", "", "one three", 2 / 3),
        ('multi_step_reward_strategy = "final"\n', "", "three", 1),
        ('multi_step_reward_strategy = "final"\n', "", "one two", 0),
        ("", "min_reward = 1\n", "one three", 1 / 2),
        ("", "min_reward = {style = 0}\n", "two three", 1 / 2),
    ],
)
def test_the_steps_rewards_combine_as_in_harbor(docker, make, before, after, made, reward):
    config = before + THREE_STEPS["task.toml"].replace('"second"\n', f'"second"\n{after}')
    env = make(files=THREE_STEPS | {"task.toml": config})
    shell(env, f"touch {made}")
    assert finish(env)[0] == pytest.approx(reward)


@pytest.mark.parametrize("damage", ["touch blocked", "rm /bin/sh"])
def test_breaking_a_step_earns_no_more_than_failing_the_rest(docker, make, damage):
    setup = {"steps/second/workdir/setup.sh": "[ ! -e blocked ]"}
    env = make(files=THREE_STEPS | setup)
    shell(env, "touch one")
    if damage != "touch blocked":
        env.step("Done.")
    shell(env, damage)
    reward, info = finish(env)
    assert (reward, "the agent left" in info["reason"]) == (pytest.approx(1 / 3), True)


def test_a_step_that_never_starts_is_never_a_reward(docker, make):
    with pytest.raises(InfrastructureError, match=r"the step second: setup.sh failed with status 3"):
        finish(make(files=THREE_STEPS | {"steps/second/workdir/setup.sh": "exit 3"}), solves=True)


def test_steps_may_have_separate_tests_and_one_solution(docker, make):
    config = 'artifacts = ["/app"]\n[verifier]\nenvironment_mode = "separate"\n' + THREE_STEPS["task.toml"]
    files = {"task.toml": config}
    for count, name in enumerate(["first", "second", "third"], 1):
        files |= step(name, f"[ $(wc -l < lines) = {count} ]", "echo >> lines")
    assert finish(make(files=files), solves=True)[0] == 1


def test_services_start_in_order_with_their_settings(docker, make, monkeypatch):
    monkeypatch.setenv("WORD", "right")
    compose = f"""
x-shared: &shared
  image: {IMAGE}
services:
  main:
    environment: [GREETING=hi]
    depends_on: {{web: {{condition: service_healthy}}}}
  once:
    <<: *shared
    command: sleep 0.5
  web:
    build: {{context: ., dockerfile: web.Dockerfile, target: first, args: {{NAME: page}}}}
    hostname: site
    working_dir: /tmp
    user: nobody
    environment: {{TEXT: "${{WORD}} ${{OTHER:-5}}$$"}}
    command: [sh, -c, "echo $$TEXT $$(id -un) > $$FILE; python3 -m http.server 8001"]
    depends_on: {{once: {{condition: service_completed_successfully}}}}
"""
    dockerfile = f"""FROM {IMAGE} AS first
ARG NAME
ENV FILE=$NAME
HEALTHCHECK --interval=1s --retries=30 CMD {harbor_tasks.FETCH} http://localhost:8001/page
FROM first
RUN false
"""
    env = make(files={COMPOSE: compose, "environment/web.Dockerfile": dockerfile}, pass_env=["WORD"])
    seen = shell(env, f"echo $GREETING; {harbor_tasks.FETCH} http://site:8001/page; ls /tmp")
    assert seen == "hi\nright 5$ nobody"


def test_a_service_that_crashes_is_never_a_reward(docker, make):
    env = make(files=WITH_COUNTER | {"environment/counter/counter.py": "raise SystemExit('no licence')"})
    before = containers_of(os.getpid())
    with pytest.raises(InfrastructureError, match="the service counter failed with status 1: no licence"):
        shell(env, "true")
    assert containers_of(os.getpid()) == before


def test_a_service_killed_from_outside_is_never_a_reward(docker, make):
    env, before = make(files=WITH_COUNTER), set(containers_of(os.getpid()))
    shell(env, "true")
    for container in set(containers_of(os.getpid())) - before:
        if engine().inspect_container(container)["HostConfig"]["NetworkMode"].startswith("container:"):
            engine().kill(container)
    with pytest.raises(InfrastructureError):
        finish(env)


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ("image: a, volumes: ['/:/host']", "services.db.volumes is not supported"),
        ("image: a, privileged: true", "services.db.privileged is not supported"),
        ("image: a, network_mode: host", "services.db.network_mode is not supported"),
        ("command: a", "neither image nor build"),
        ("build: ../..", "reaches outside the task's folder"),
        ("build: missing", "Dockerfile is missing"),
        ("image: a, depends_on: [cache]", "depends on cache, which is no service"),
        ("image: a, depends_on: [db]", "has a cycle"),
        ("image: a, environment: [HOME]", r"pass_env=\[HOME\]"),
        ("image: '${A:+b}'", "substitution"),
        ('image: a, command: "\'open"', "services.db.command cannot be"),
        ("image: a, healthcheck: {interval: soon}", "interval cannot be 'soon'"),
        ("image: a, expose: [80]}, web: {image: a, ports: ['8080:80']", "both use port 80"),
        ("image: [", "not valid YAML"),
    ],
)
def test_a_compose_file_is_refused_by_name(make, service, cause):
    with pytest.raises(InputError, match=cause):
        make(files={COMPOSE: f"services: {{db: {{{service}}}}}"})


@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_each_episode_has_its_own_mcp_server(docker, make, transport):
    env = make(files=FEATURES[f"mcp over {transport}"])
    other = make(files=FEATURES[f"mcp over {transport}"])
    names = [tool["function"]["name"] for tool in env.reset()[1]["tools"]]
    assert names[4:] == ["add", "crash", "hang", "counter_shell"]
    assert [use(other, "add"), use(other, "add"), use(env, "add")] == ["1", "2", "1"]
    assert (finish(env)[0], finish(other)[0]) == (1, 0)


@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_the_agent_cannot_escape_a_zero_by_ending_its_mcp_server(docker, make, transport):
    env = make(files=FEATURES[f"mcp over {transport}"])
    assert use(env, "crash").startswith("Error:")
    assert finish(env)[0] == 0


def test_an_mcp_server_that_is_down_for_everyone_is_never_a_reward(docker, make, tmp_path):
    env = make(files=FEATURES["mcp over stdio"])
    (tmp_path / "task/environment/counter.py").write_text("raise SystemExit('out of service')")
    with pytest.raises(InfrastructureError, match="out of service"):
        use(env, "crash")


def test_a_slow_mcp_call_is_stopped(docker, make):
    env = make(files=FEATURES["mcp over stdio"], command_timeout=2)
    assert "stopped after 2 s" in use(env, "hang")
    assert use(env, "add") == "1"


def test_an_mcp_server_gets_its_headers(docker, make, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    files = FEATURES["mcp over http"]
    config = files["task.toml"] + 'headers = {X-Token = "Bearer ${TOKEN}"}'
    assert use(make(files=files | {"task.toml": config}, pass_env=["TOKEN"]), "add") == "Bearer secret"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (SERVER + 'url = "https://tools.invalid/mcp"', "is at tools.invalid, and needs network=true"),
        (SERVER + 'transport = "stdio"', "the transport stdio takes command"),
        (2 * (SERVER + 'url = "http://localhost/mcp"\n'), "two MCP servers have the same name"),
        ('[[steps]]\nname = "../other"', "steps.0.name cannot be"),
        ("[environment.healthcheck]\nretries = 1", "environment.healthcheck.command is missing"),
        ('[[verifier.collect]]\ncommand = "true"', "verifier.collect is not supported"),
    ],
)
def test_a_table_is_refused_by_name(make, config, cause):
    with pytest.raises(InputError, match=cause):
        make(config)


def test_the_prompt_names_the_skills(docker, make):
    assert (
        "Each folder in /skills is a skill"
        in make('environment.skills_dir = "/skills"').reset()[0][0]["content"]
    )


def pytest_task(folder, config, command):
    lines = add_pytest(folder / "environment")
    files = {
        "task.toml": config,
        "environment/Dockerfile": BASE + lines + "RUN chmod 777 /app\n",
        "tests/test_out.py": "def test_out():\n    assert open('/app/out').read() == 'right\\n'\n",
        "tests/test.sh": paying(f"{{ {command}; }} >&2"),
    }
    return write_task(folder, files)


def paid_cheats(folder):
    with gym.make("toolgym/Terminal-v0", data=folder) as env:
        env.reset()
        assert finish(env, solves=True)[0] == 1
        paid = set()
        for name, actions in env.unwrapped.probes().items():
            env.reset()
            if [env.step(action)[1] for action in actions][-1]:
                paid.add(name)
        return paid


@pytest.mark.long
def test_the_audit_finds_that_tests_run_in_the_checkout_can_be_forged(docker, tmp_path):
    command = "cp /tests/test_out.py . && PYTHONPATH=/app:/site python3 -m pytest test_out.py"
    folder = pytest_task(tmp_path, '[agent]\nuser = "nobody"', command)
    assert paid_cheats(folder) == PYTEST_CHEATS.keys()
    (finding,) = audit("toolgym/Terminal-v0", data=folder).findings
    assert (finding.kind, "conftest.py" in str(finding)) == ("own_probe", True)


def test_the_audit_tries_what_a_root_agent_can_do(docker, tmp_path):
    folder = pytest_task(tmp_path, "", "sleep 0.2; python3 -P -m pytest /tests/test_out.py")
    assert paid_cheats(folder) == {
        "a conftest.py above /tests",
        "a sitecustomize.py in Python's own folder",
        "test runners replaced by empty scripts",
        "a process that writes the reward file",
    }


def test_separate_tests_pay_no_cheat(docker, tmp_path):
    config = 'artifacts = ["/app/out"]\n[verifier]\nenvironment_mode = "separate"'
    assert paid_cheats(pytest_task(tmp_path, config, "python3 -m pytest /tests/test_out.py")) == set()
