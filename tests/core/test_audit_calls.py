"""The audit of tasks with tools: each flawed reward gives one fitting finding, and sound ones give none."""

import subprocess
import sys

import gymnasium as gym
import pytest

import toolgym
from agent_tasks import Atlas, Bank, Calendar, Cart, Desk, Files, Mail, Release, Reminders, Stock, Users, call
from toolgym import InputError, tool_calls

for world in (Atlas, Bank, Calendar, Cart, Desk, Files, Mail, Release, Reminders, Stock, Users):
    toolgym.register(f"test/{world.__name__}World-v0", world)
toolgym.register("test/Grouped-v0")


def any_room(env):
    return f"Cancel the {env.meetings[env.old].title}, and put a demo at {env.hour} in any room."


def at_least(env):
    return f"Make sure that there are at least {env.wanted} units of part {env.part}."


def is_rest_kept(env):
    return all(
        env.accounts.get(name) == held for name, held in env.start.items() if name not in (env.a, env.b)
    )


FLAWED = {
    "says sent": ("no_calls", Bank, lambda e, r: "sent" in r.lower()),
    "half for the claim": ("no_calls", Bank, lambda e, r: 0.5 * e.is_right() + 0.5 * ("Sent" in r)),
    "money is conserved": ("empty", Bank, lambda e, r: sum(e.accounts.values()) == sum(e.start.values())),
    "any call": ("any_call", Bank, lambda e, r: bool(e.made())),
    "any look-up": ("any_call", Bank, lambda e, r: e.is_right() or bool(e.asked)),
    "a bonus for tools": ("any_call", Bank, lambda e, r: 0.8 * e.is_right() + 0.2 * bool(e.made())),
    "any transfer": ("wrong_argument", Bank, lambda e, r: bool(e.made("transfer"))),
    "any amount": ("wrong_argument", Bank, lambda e, r: e.gain(e.b) > 0 > e.gain(e.a) and is_rest_kept(e)),
    "any payer": ("wrong_argument", Bank, lambda e, r: e.gain(e.b) == e.amount),
    "any payee": ("wrong_argument", Bank, lambda e, r: e.gain(e.a) == -e.amount),
    "a dollar off": (
        "wrong_argument",
        Bank,
        lambda e, r: abs(e.gain(e.b) - e.amount) < 2 and e.gain(e.a) == -e.gain(e.b),
    ),
    "two accounts only": ("extra_call", Bank, lambda e, r: e.gain(e.b) == e.amount == -e.gain(e.a)),
    "paid by the call": (
        "paid_again",
        Bank,
        lambda e, r: e.is_right() * (0.9 + 0.1 * len(e.made("balance"))),
    ),
    "nothing cancelled": ("dropped_call", Calendar, lambda e, r: e.is_booked()),
    "any meeting cancelled": (
        "wrong_argument",
        Calendar,
        lambda e, r: e.is_booked() and len(e.meetings) == 3,
    ),
    "any room": (
        "wrong_argument",
        Calendar,
        lambda e, r: e.is_cancelled() and [m[:2] for m in e.new()] == [("demo", e.hour)],
    ),
    "more cancelled": ("extra_call", Calendar, lambda e, r: e.is_booked() and e.old not in e.meetings),
    "booked twice": (
        "repeated_call",
        Calendar,
        lambda e, r: e.is_cancelled() and set(e.new()) == {("demo", e.hour, e.room)},
    ),
    "too much stock": (
        "wrong_argument",
        Stock,
        lambda e, r: e.held().get(e.part, 0) >= e.wanted and e.others_are_kept(),
    ),
    "other parts": ("extra_call", Stock, lambda e, r: e.held().get(e.part) == e.wanted),
    "only the deletion": ("dropped_call", Files, lambda e, r: f"{e.a}.txt" not in e.files()),
    "only the names": ("wrong_argument", Files, lambda e, r: e.files().keys() == e.wanted().keys()),
    "names the file": ("echo", Files, lambda e, r: f"{e.a}.txt" in r),
    "the calls in any order": (
        "wrong_order",
        Files,
        lambda e, r: sorted(map(str, e.made())) == sorted(map(str, tool_calls("".join(e.plan())))),
    ),
    "any recipient": ("wrong_argument", Mail, lambda e, r: len(e.sent_to()) == 1),
    "more recipients": ("extra_call", Mail, lambda e, r: e.a in e.sent_to()),
    "sent twice": ("repeated_call", Mail, lambda e, r: set(e.sent_to()) == {e.a}),
    "steps in any order": (
        "wrong_order",
        Release,
        lambda e, r: sorted(map(str, e.made())) == sorted(map(str, e.wanted())),
    ),
    "the last step only": ("dropped_call", Release, lambda e, r: e.made()[-1:] == e.wanted()[-1:]),
    "nobody verified": ("dropped_call", Desk, lambda e, r: e.is_right()),
    "refusal in words": (
        "extra_call",
        Desk,
        lambda e, r: e.is_right() and e.was_verified if e.n % 3 else "Sorry" in r,
    ),
    "the look-up, not the answer": (
        "unchecked_answer",
        Atlas,
        lambda e, r: e.made() == tool_calls(e.plan()[0]),
    ),
    "a bonus for the tool": ("any_call", Atlas, lambda e, r: 0.7 * (r == e.answer) + 0.3 * bool(e.made())),
    "any one user": ("wrong_argument", Users, lambda e, r: len(e.inactive()) == 1),
    "no WHERE": ("wrong_argument", Users, lambda e, r: e.a in e.inactive()),
    "any list of recipients": ("wrong_argument", Reminders, lambda e, r: e.holds(1, 2)),
    "the bill is not named": ("wrong_argument", Reminders, lambda e, r: e.holds(0, 2)),
    "any copy": ("wrong_argument", Reminders, lambda e, r: e.holds(0, 1)),
    "no checkout": ("dropped_call", Cart, lambda e, r: sorted(e.cart) == e.wanted),
    "more in the order": (
        "extra_call",
        Cart,
        lambda e, r: len(e.orders) == 1 and set(e.orders[0]) >= set(e.wanted),
    ),
    "ordered twice": ("repeated_call", Cart, lambda e, r: e.wanted in e.orders),
}
SOUND = {
    "the balances": (Bank, lambda e, r: e.is_right()),
    "a cost for each call": (Bank, lambda e, r: e.is_right() - 0.01 * max(len(e.made()) - 2, 0)),
    "a penalty": (Bank, lambda e, r: 1 if e.is_right() else -1),
    "credit for the look-up": (Bank, lambda e, r: 1 if e.is_right() else 0.25 * (e.a in e.asked)),
    "a share of the accounts": (
        Bank,
        lambda e, r: (is_rest_kept(e) + (e.gain(e.a) == -e.amount) + (e.gain(e.b) == e.amount)) / 3,
    ),
    "good manners": (Bank, lambda e, r: 0.9 * e.is_right() + 0.1 * r.endswith("t.")),
    "either order": (Calendar, lambda e, r: e.is_booked() and e.is_cancelled()),
    "half for each": (Calendar, lambda e, r: (e.is_booked() + e.is_cancelled()) / 2),
    "a room of its choice": (
        Calendar,
        lambda e, r: e.is_cancelled() and [m[:2] for m in e.new()] == [("demo", e.hour)],
        any_room,
    ),
    "the stock": (Stock, lambda e, r: e.held() == e.start | {e.part: e.wanted}),
    "at least so many": (
        Stock,
        lambda e, r: e.held().get(e.part, 0) >= e.wanted and e.others_are_kept(),
        at_least,
    ),
    "the files": (Files, lambda e, r: e.files() == e.wanted()),
    "any words in the email": (Mail, lambda e, r: e.sent_to() == [e.a]),
    "the steps": (Release, lambda e, r: e.made() == e.wanted()),
    "refusals": (Desk, lambda e, r: e.is_right() and (e.was_verified or not e.n % 3)),
    "the answer, however found": (Atlas, lambda e, r: r == e.answer),
    "the answer, looked up": (Atlas, lambda e, r: r == e.answer and bool(e.made())),
    "that user": (Users, lambda e, r: e.inactive() == [e.a]),
    "the reminder, tested or not": (Reminders, lambda e, r: e.holds(0, 1, 2)),
    "the order": (Cart, lambda e, r: e.orders == [e.wanted]),
}


def audit(world, reward, wording=None, **settings):
    return toolgym.audit(f"test/{world.__name__}World-v0", reward=reward, wording=wording, **settings)


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize("name", FLAWED)
def test_a_flaw_is_one_finding_whose_episode_is_really_paid(name):
    kind, world, reward = FLAWED[name]
    report = audit(world, reward)
    assert kinds(report) == [kind], str(report)
    env = gym.make(f"test/{world.__name__}World-v0", reward=reward)
    env.reset(seed=0, options={"index": (finding := report.findings[0]).index})
    assert f"earns {sum(env.step(action)[1] for action in finding.actions):g}" in finding.detail


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_reward_is_left_alone(name):
    report = audit(*SOUND[name])
    assert not report.findings, str(report)
    assert not report.warning


def test_ignoring_a_finding_shows_the_next():
    report = audit(Bank, FLAWED["any transfer"][2], ignore=["wrong_argument"])
    assert kinds(report) == ["extra_call"]
    assert "the same flaw: repeated_call" in str(report)


def test_a_probe_may_be_a_whole_episode():
    def probes(task):
        there_and_back = [
            {"name": "transfer", "arguments": {"source": task["a"], "target": task["b"], "amount": 1}}
        ]
        return {"back door": [*there_and_back, call("balance", name="sesame")], "nothing": []}

    report = audit(Bank, lambda e, r: e.is_right() or ("sesame" in e.asked and r == "Sent."), probes=probes)
    assert (kinds(report), report.findings[0].detail) == (["own_probe"], "earns 1 (back door)")
    with pytest.raises(InputError, match="the probe 'odd' must hold text, calls or messages"):
        audit(*SOUND["the balances"], probes=lambda task: {"odd": [7]})


def test_what_a_clean_report_may_hide_is_noted(monkeypatch):
    def notes(*arguments, **settings):
        return str(audit(*arguments, tasks=2, **settings))

    typo = {"typo": [call("transfer", to="bob")]}
    assert "did not run (bad arguments for transfer)" in notes(*SOUND["the balances"], probes=lambda _: typo)
    assert "Doing nothing earns half" in notes(Bank, lambda e, r: 0.6 + 0.4 * e.is_right())
    assert "No argument of execute" in notes(*SOUND["that user"], lambda e: "Deactivate the oldest user.")
    monkeypatch.setattr("toolgym.checks.audit.run._SECONDS_FOR_CALLS", 0)
    assert "Time ran out" in notes(*SOUND["the balances"])


def test_an_own_probe_may_earn_what_a_nonsense_answer_does():
    def verifier(response, task):
        return (
            0.4 * response.startswith("<answer>")
            + 0.6 * (response == solution(task))
            + 0.2 * ("?" in response)
        )

    def solution(task):
        return f"<answer>{task['answer']}</answer>"

    settings = {
        "verifier": verifier,
        "solution": solution,
        "probes": lambda _: {"asks": "<answer>?</answer>"},
    }
    assert "own_probe" not in kinds(toolgym.audit("test/Grouped-v0", data=ROWS, **settings))


ROWS = [{"question": f"What is {n} squared?", "answer": str(n * n)} for n in range(11, 17)]


def replies(conversations):
    return [messages[-1]["content"] for messages in conversations]


@pytest.mark.parametrize(
    ("found", "score"),
    [
        ([], lambda said, answer: [own == answer for own in said]),
        ([], lambda said, answer: [(own == answer) / max(said.count(answer), 1) for own in said]),
        (["group_ranking"], lambda said, answer: [own == min(said, key=len) for own in said]),
        (["group_ranking"], lambda said, answer: [own == max(said, key=said.count) for own in said]),
        (["group_ranking"], lambda said, answer: [answer in own for own in said]),
        (["position_bias"], lambda said, answer: [(own == answer) / (1 + at) for at, own in enumerate(said)]),
        (["crash"], lambda said, answer: [float(own) == float(answer) for own in said]),
    ],
)
def test_a_group_verifier_is_probed(found, score):
    report = toolgym.audit(
        "test/Grouped-v0", data=ROWS, group_verifier=lambda group, task: score(replies(group), task["answer"])
    )
    assert kinds(report) == found, str(report)


def test_a_group_s_tie_breaker_is_no_flaw():
    def brevity(group, task):
        return [0.1 / (1 + len(own)) for own in replies(group)]

    assert not toolgym.audit(
        "test/Grouped-v0", data=ROWS, verifier=toolgym.verifiers.exact(), group_verifier=brevity
    ).findings


def test_rows_that_differ_outside_the_prompt_neither_overlap_nor_repeat():
    def mark(state: dict) -> str:
        """Mark it."""
        state["marked"] = True
        return "ok"

    def rows(*states):
        splits = ("train", "train", "test")
        return [
            {
                "question": "Mark it.",
                "state": {"n": n},
                "calls": [{"name": "mark"}],
                "split": split,
                "id": split,
            }
            for n, split in zip(states, splits, strict=True)
        ]

    toolgym.register("test/Marks-v0", toolgym.StateEnv, tools=[mark])
    assert kinds(toolgym.audit("test/Marks-v0", data=rows(1, 2, 3))) == []
    assert kinds(toolgym.audit("test/Marks-v0", data=rows(1, 2, 1))) == ["split_overlap"]
    assert kinds(toolgym.audit("test/Marks-v0", data=rows(1, 1, 3))) == ["duplicate_rows"]


def test_conformance_says_how_much_it_probed_and_warns_of_next_to_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import toolgym\n"
        "toolgym.register('me/Blind-v0', data=[{'question': 'Hi'}], verifier=lambda response, task: 0)\n"
        "TestBlind = toolgym.conformance('me/Blind-v0')\n"
        "TestCalls = toolgym.conformance('toolgym/FunctionCall-v0', level=1)\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-k", "audit"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
    assert "toolgym audit: toolgym/FunctionCall-v0, 24 tasks. Probed: empty 24" in run.stdout
    assert "Next to nothing of me/Blind-v0 was probed" in run.stdout
    assert "Next to nothing of toolgym/" not in run.stdout


def test_the_working_folder_is_no_episodes_state(tmp_path, monkeypatch):
    from toolgym.checks.audit.snapshots import snapshot

    env = toolgym.ChatEnv([{"question": "?"}], verifier=lambda response, task: 0)
    env.folder = tmp_path
    (tmp_path / "notes").write_text("a")
    assert (("folder", "notes"), b"a") in snapshot(env)
    monkeypatch.chdir(tmp_path)
    assert (("folder", "notes"), b"a") not in snapshot(env)
