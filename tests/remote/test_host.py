"""`toolgym host` and `Remote-v0`, with a toolgym at each end."""

import asyncio
import json
import signal
import threading
from contextlib import ExitStack, closing

import gymnasium as gym
import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from hosting import REMOTE, host_process, hosted, port_of, rewards_of, train_briefly
from scripted import Says
from support import ROWS, Countdown, call, eventually, exact, share_of_digits
from toolgym import InfrastructureError, InputError, Verdict, register
from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject, solution_of
from toolgym.errors import BadRowError
from toolgym.interface import Traits
from toolgym_agent import AgentEnv, Budget, StopReason, rollout
from toolgym_cli.hosting import app, task
from toolgym_tasks.remote.wire import MAX_MESSAGE_BYTES
from toolgym_trainer.rollout.tasks import plan_one_task, row_key

KEY = "a-key-of-enough-length"
SECRET = "xyzzy-42"
COPIES = [{"question": f"Q{n % 20}", "answer": str(n % 40), "id": n} for n in range(60)]
began, ended, gate = [], [], threading.Event()


class Held(Countdown):
    """Says when its episodes begin and end, and fails or hangs on request."""

    def begin(self, task):
        began.append(self)
        return super().begin(task)

    def respond(self, response):
        if response == "crash":
            raise ZeroDivisionError("a bug")
        if response == "hang":
            gate.wait(60)
        return super().respond(response)

    def end(self):
        ended.append(self)


def with_parts(response, task, tokens):
    return Verdict(exact(response, task), f"wanted {task['answer']}", parts={"tokens": tokens[-1]})


def longest_wins(conversations, task):
    return [Verdict(len(own[-1]["content"]), task["answer"]) for own in conversations]


register("test/Held-v0", Held)
register("test/Secret-v0", data=[{"question": "Guess.", "answer": SECRET}], verifier=with_parts, tools=[])
register("test/HostedAgent-v0", AgentEnv, data=ROWS, verifier=exact)
register("test/Ranked-v0", data=ROWS, group_verifier=longest_wins)
register("test/Copies-v0", data=COPIES, verifier=share_of_digits)


@pytest.fixture
def stack():
    began.clear(), ended.clear(), gate.clear()
    with ExitStack() as stack:
        yield stack
        gate.set()


@pytest.fixture
def remote(stack):
    return lambda url, **kwargs: stack.enter_context(closing(gym.make(REMOTE, url=url, **kwargs)))


@pytest.fixture(scope="module")
def reverse_url():
    """In a process of its own, since one check counts this one's threads."""
    with host_process("support:test/Reverse-v0") as (_, url):
        yield url


def socket_of(url, **options):
    return connect(f"ws{url[4:]}/ws", proxy=None, **options)


def ask(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return json.loads(socket.recv(60))["data"]


def sessions_of(url):
    return httpx.get(f"{url}/metadata", trust_env=False).json()["sessions"]


@pytest.mark.parametrize(
    ("task_id", "kwargs"),
    [
        ("test/Reverse-v0", {}),
        ("test/Countdown-v0", {"max_turns": 2}),
        ("test/Countdown-v0", {"max_episode_steps": 2}),
        ("toolgym/Support-v0", {}),
        ("toolgym/TicTacToe-v0", {}),
    ],
)
@pytest.mark.parametrize("split", ["train", "test"])
def test_every_step_equals_the_one_in_process(task_id, kwargs, split, stack, remote):
    here = stack.enter_context(closing(gym.make(task_id, split=split, **kwargs)))
    there = remote(stack.enter_context(hosted(task_id, **kwargs)), split=split)
    for name in ("num_tasks", "has_splits", "split", "max_turns", "seats", "plays_several_seats"):
        assert getattr(there.unwrapped, name) == getattr(here.unwrapped, name)
    assert Traits.of(there) == Traits.of(here)
    for seed in range(3):
        assert there.reset(seed=seed) == here.reset(seed=seed)
        first = [call("reverse", text="é\ud800"), call("no/such/../tool"), "5"][seed]
        result = there.step(first)
        assert result == here.step(first)
        while not (result[2] or result[3]):
            action = solution_of(here) or str(len(here.unwrapped.messages) % 9 + 1)
            result = there.step(action)
            # Gymnasium's `TimeLimit` gives no reason.
            expected = here.step(action)
            assert result[:4] == expected[:4]
            assert {"reason": "", **result[4]} == {"reason": "", **expected[4]}


def test_a_seeded_training_run_equals_the_one_in_process(tiny_model, tmp_path):
    here = train_briefly(tiny_model("talker"), tmp_path / "here", "test/Copies-v0")
    with hosted("test/Copies-v0") as url:
        there = train_briefly(tiny_model("talker"), tmp_path / "there", REMOTE, url=url)
    seen = [[(own.index, own.rewards, own.messages) for step in run for own in step] for run in (here, there)]
    assert seen[0] == seen[1]
    assert len({own.reward for step in there for own in step}) > 1


def test_copies_of_a_row_are_held_out_together_as_in_process(monkeypatch):
    monkeypatch.setattr(task, "ROWS_IN_A_PAGE", 7)
    with (
        hosted("test/Copies-v0") as url,
        plan_one_task("test/Copies-v0", {}, tasks_per_step=1) as here,
        plan_one_task(REMOTE, {"url": url}, tasks_per_step=1) as there,
    ):
        (ours,), (theirs,) = here.sources, there.sources
        assert (theirs.train_rows, theirs.eval_tasks) == (ours.train_rows, ours.eval_tasks)
        assert len({row_key(theirs.train_envs.task_env.task_at(row)) for row in range(60)}) == 40


@pytest.mark.filterwarnings("ignore:Next to nothing")
@pytest.mark.parametrize("check", checks_of(Subject("")))
def test_a_hosted_task_passes_the_checks_and_the_audit(check, reverse_url):
    checks_of(Subject(REMOTE, {"url": reverse_url}))[check]()


def test_token_counts_and_parts_cross_the_wire(stack, remote):
    env = remote(stack.enter_context(hosted("test/Secret-v0")))
    env.reset()
    _, reward, _, _, info = env.step({"role": "assistant", "content": SECRET, "tokens": 77})
    assert (env.unwrapped.counts_tokens, reward, info["parts"]) == (True, 1.0, {"tokens": 77})


def test_the_host_scores_groups(stack):
    envs = stack.enter_context(
        closing(gym.make_vec(REMOTE, 2, url=stack.enter_context(hosted("test/Ranked-v0"))))
    )
    episodes = asyncio.run(rollout(envs, Says(lambda episode: "x" * (1 + episode.member)), [1], group_size=2))
    assert [(own.reward, own.reason) for own in episodes] == [(1, ROWS[1]["answer"]), (2, ROWS[1]["answer"])]


def test_a_task_that_runs_an_agent_takes_its_time_limit(stack):
    async def agent(task, base_url):
        asked = {"model": "policy", "messages": [{"role": "user", "content": task["question"]}]}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
            answer = await client.post(f"{base_url}/chat/completions", json=asked)
        await asyncio.sleep(60 * (task["answer"] != "cba"))
        return answer.json()["choices"][0]["message"]["content"]

    url = stack.enter_context(hosted("test/HostedAgent-v0", agent=agent))
    envs = stack.enter_context(closing(gym.make_vec(REMOTE, 1, url=url)))
    (won,) = asyncio.run(rollout(envs, Says(lambda _: "cba"), [0], budget=Budget(max_seconds=60)))
    (late,) = asyncio.run(rollout(envs, Says(lambda _: "cba"), [1], budget=Budget(max_seconds=1)))
    assert (won.reward, won.stop, late.stop) == (1.0, StopReason.DONE, StopReason.TIME_LIMIT)


def test_the_answer_stays_on_the_server_until_the_end(stack):
    class Leaky(gym.Wrapper):
        def reset(self, **kwargs):
            messages, info = super().reset(**kwargs)
            return messages, info | {"row": dict(self.unwrapped.task), "reason": SECRET}

    def public(url):
        routes = ("metadata", "schema", "rows?split=train")
        return [httpx.get(f"{url}/{route}", trust_env=False).raise_for_status().text for route in routes]

    url = stack.enter_context(hosted("test/Secret-v0", slot_wrappers=[Leaky]))
    other = stack.enter_context(hosted("test/Secret-v0", data=[{"question": "Guess.", "answer": "else"}]))
    assert public(url) == public(other)  # so not even a hash of the answer is there
    with socket_of(url) as socket:
        early = [ask(socket, "reset"), ask(socket, "state"), ask(socket, "step", wrong="field")]
        assert SECRET not in json.dumps(early)
        assert ask(socket, "step", content="no")["observation"]["info"]["reason"] == f"wanted {SECRET}"


@pytest.mark.parametrize("kwargs", [{}, {"max_episode_steps": 1}])
def test_a_step_after_the_end_is_never_paid(kwargs, stack, remote):
    url = stack.enter_context(hosted("test/Countdown-v0", **kwargs))
    actions = ["3", "2", "1"][: kwargs.get("max_episode_steps")]
    with socket_of(url) as socket:
        ask(socket, "reset")
        assert [ask(socket, "step", content=action)["done"] for action in actions][-1]
        assert ask(socket, "step", content="2")["message"] == "no episode is running: send a reset first"
    env = remote(url)
    assert rewards_of(env, actions) == [1.0] * len(actions)
    with pytest.raises(gym.error.ResetNeeded):
        env.step("2")


def test_plain_resets_go_through_the_rows_in_order():
    with hosted("test/Reverse-v0") as url, socket_of(url) as first, socket_of(url) as second:
        indices = [ask(socket, "reset")["observation"]["info"]["index"] for socket in (first, second) * 2]
    assert indices == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("frame", "code", "words"),
    [
        ("{", "INVALID_JSON", "not JSON"),
        ("[" * 100_000, "INVALID_JSON", "not JSON"),
        ("[]", "VALIDATION_ERROR", "must look like"),
        ('{"type": ["mcp"]}', "UNKNOWN_TYPE", "reset, step, state or close"),
        ('{"type": "reset", "data": {"row": 1}}', "VALIDATION_ERROR", "reset: row"),
        ('{"type": "reset", "data": {"seed": -1}}', "VALIDATION_ERROR", "reset: seed"),
        ('{"type": "step", "data": {}}', "VALIDATION_ERROR", "text in content"),
        ('{"type": "step", "data": {"message": "cba"}}', "VALIDATION_ERROR", "text in content"),
        ('{"type": "step", "data": {"content": 7}}', "VALIDATION_ERROR", "text in content"),
        ('{"type": "step", "data": {"role": "user", "content": ""}}', "VALIDATION_ERROR", "text in content"),
        (
            '{"type": "step", "data": {"role": "assistant", "content": "", "tokens": -1}}',
            "VALIDATION_ERROR",
            "tokens",
        ),
    ],
    ids=range(11),
)
def test_a_bad_frame_is_refused_and_the_episode_goes_on(frame, code, words, reverse_url):
    with socket_of(reverse_url) as socket:
        ask(socket, "reset", index=0)
        socket.send(frame)
        error = json.loads(socket.recv(60))["data"]
        assert (error["code"], words in error["message"]) == (code, True)
        assert ask(socket, "step", content="cba")["reward"] == 1


def test_errors_keep_their_types(stack, remote):
    def tools_named(row):
        return {"question": "Q", "answer": "A", "tools": ["reverse", "missing"] if row == 1 else ["reverse"]}

    rows = [{"answer": "no question"}, *map(tools_named, range(1, 12))]
    env = remote(stack.enter_context(hosted("test/Reverse-v0", data=rows))).unwrapped
    assert list(env.usable_indices(range(3))) == [1, 2]
    for index, words in enumerate(["has no field 'question'", "names missing"]):
        with pytest.raises(BadRowError, match=words):
            env.reset(options={"index": index})
    assert rewards_of(env, ["A"], options={"index": 2}) == [1.0]
    env = remote(stack.enter_context(hosted("test/Held-v0")))
    with pytest.raises(InfrastructureError, match="ZeroDivisionError: a bug"):
        rewards_of(env, ["crash"])
    assert rewards_of(env, ["3"]) == [1.0]


def test_a_rollout_survives_a_restart_and_pays_no_broken_episode(stack):
    first = stack.enter_context(ExitStack())
    url = first.enter_context(hosted("test/Countdown-v0"))
    envs = stack.enter_context(closing(gym.make_vec(REMOTE, 4, url=url)))
    restarts = []

    def count_down(episode):
        if len(episode.rewards) == 1 and not restarts:
            first.close()
            restarts.append(
                threading.Timer(0.2, stack.enter_context, [hosted("test/Countdown-v0", port=port_of(url))])
            )
            restarts[0].start()
        return str(3 - len(episode.rewards))

    episodes = asyncio.run(rollout(envs, Says(count_down), [0, 0], group_size=4))
    restarts[0].join()
    assert {(own.reward, own.stop) for own in episodes} == {(3.0, StopReason.DONE)}
    assert any(own.retries for own in episodes)


def test_a_host_that_comes_back_with_other_rows_ends_the_job(stack):
    with hosted("test/Reverse-v0") as url:
        envs = stack.enter_context(closing(gym.make_vec(REMOTE, 1, url=url)))
        envs.reset()
    stack.enter_context(hosted("test/Reverse-v0", port=port_of(url), data=ROWS[::-1]))
    with pytest.raises(InfrastructureError, match="no connection"):
        envs.step(["cba"])
    envs.discard_slot(0)
    with pytest.raises(InputError, match="other tasks") as caught:
        envs.reset()
    assert not isinstance(caught.value, BadRowError)


def test_a_full_host_makes_a_client_wait_and_then_fail(stack, remote):
    url = stack.enter_context(hosted("test/Held-v0", max_sessions=1))
    (holder := remote(url)).reset()
    with pytest.raises(InfrastructureError, match=r"is full.*--max-sessions"):
        remote(url, wait=0.05).reset()
    threading.Timer(0.1, holder.close).start()
    assert rewards_of(remote(url), ["3", "2", "1"]) == [1.0] * 3
    assert ended == began == [began[0]] * 2
    assert rewards_of(remote(url), ["3"]) == [1.0]  # a connection with no episode holds no session


def test_connections_are_limited(monkeypatch):
    monkeypatch.setattr(app, "MAX_CONNECTIONS", 1)
    with hosted("test/Reverse-v0") as url, socket_of(url), socket_of(url) as second:
        assert json.loads(second.recv(60))["data"]["code"] == "CAPACITY_REACHED"


def test_an_idle_session_is_released_and_its_episode_fails(stack, remote):
    env = remote(url := stack.enter_context(hosted("test/Held-v0", idle_timeout=0.5)))
    env.reset()
    assert eventually(lambda: ended and not sessions_of(url))
    with pytest.raises(InfrastructureError, match=r"idle for 0\.5 s"):
        env.step("3")
    assert env.reset()[0] == [{"role": "user", "content": "Count down from 3."}]


@pytest.mark.parametrize("side", ["host", "client"])
def test_a_step_that_hangs_fails_at_either_deadline(side, stack, remote):
    url = stack.enter_context(hosted("test/Held-v0", timeout=1 if side == "host" else 60))
    env = remote(url, timeout=1 if side == "client" else 60)
    with pytest.raises(InfrastructureError, match="did not answer within 1 s"):
        rewards_of(env, ["hang"])
    gate.set()
    assert eventually(lambda: not sessions_of(url))


def test_a_message_over_the_limit_is_refused_at_both_ends(reverse_url, remote):
    with pytest.raises(InfrastructureError, match=f"may have {MAX_MESSAGE_BYTES} bytes"):
        rewards_of(remote(reverse_url), ["x" * MAX_MESSAGE_BYTES])
    with socket_of(reverse_url) as socket:
        ask(socket, "reset")
        with pytest.raises(ConnectionClosed):
            ask(socket, "step", content="x" * MAX_MESSAGE_BYTES)


def test_a_key_guards_all_but_health(stack, remote, monkeypatch):
    url = stack.enter_context(hosted("test/Reverse-v0", key=KEY))
    with httpx.Client(base_url=url, trust_env=False) as client:
        statuses = [
            client.get(path).status_code for path in ("health", "metadata", "schema", "rows?split=train")
        ]
        assert [*statuses, client.post("score_group").status_code] == [200, 401, 401, 401, 401]
    monkeypatch.setenv("TOOLGYM_API_KEY", KEY)  # a client never sends this one
    with pytest.raises(InputError, match="set TOOLGYM_REMOTE_KEY"):
        remote(url)
    monkeypatch.setenv("TOOLGYM_REMOTE_KEY", KEY)
    assert rewards_of(remote(url), ["cba"]) == [1.0]
    monkeypatch.setenv("TOOLGYM_REMOTE_KEY", "wrong")
    with pytest.raises(InputError, match=r"refused the key \(HTTP 403\)"):
        remote(url).reset()


def test_another_sites_page_cannot_use_a_host_with_no_key(reverse_url):
    with pytest.raises(InvalidStatus, match="403"), socket_of(reverse_url, origin="https://site.example"):
        pass
    with socket_of(reverse_url, origin=reverse_url) as socket:
        assert ask(socket, "reset")["done"] is False


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"url": None}, "needs url="),
        ({"url": "localhost:8000"}, "must look like"),
        ({"url": "http://me:secret@127.0.0.1"}, "no password"),
        ({"protocol": "nemo-gym"}, "no protocol nemo-gym"),
        ({"protocol": "nemo"}, "needs data="),
        ({"protocol": "nemo", "data": ROWS}, "no NeMo Gym resource server"),
        ({"data": ROWS}, "give data to `toolgym host`"),
        ({"show": ["a"]}, "show does not apply"),
        ({"max_turns": 11}, "allows 10 turns"),
        ({"split": "dev"}, "split must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
)
def test_a_bad_argument_is_named(kwargs, words, reverse_url):
    with pytest.raises(InputError, match=words):
        gym.make(REMOTE, **{"url": reverse_url} | kwargs)


@pytest.mark.parametrize(
    ("arguments", "words"), [(["--host", "0.0.0.0"], "set TOOLGYM_API_KEY"), (["split=test"], "both splits")]
)
def test_the_command_refuses_before_it_listens(arguments, words, monkeypatch):
    from typer.testing import CliRunner

    from toolgym_cli.main import app

    monkeypatch.delenv("TOOLGYM_API_KEY", raising=False)
    with pytest.raises(InputError, match=words):
        CliRunner().invoke(app, ["host", "test/Reverse-v0", *arguments], catch_exceptions=False)


def test_the_command_serves_and_stops_cleanly(remote):
    with host_process("support:test/Countdown-v0", "max_turns=2") as (process, url):
        env = remote(url)
        assert rewards_of(env, ["3"]) == [1.0]
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), env.unwrapped.max_turns) == (0, 2)
