"""The real skyrl-gym, reasoning-gym and verifiers, as tasks."""

import signal
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest

from pictures import png, spelled, url_of
from scripted import assert_exact, scripted_policy
from support import call, reverse
from toolgym import InfrastructureError, InputError, audit
from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject
from toolgym_agent import rollout

SQUARES = [{"question": f"What is {n} squared?", "answer": str(n * n)} for n in range(11, 20)]
SKYRL_ROWS = [
    {
        "prompt": [{"role": "user", "content": row["question"]}],
        "env_class": "gsm8k",
        "reward_spec": {"method": "rule", "ground_truth": row["answer"]},
    }
    for row in SQUARES
]


def squares(tools=False, broken=False, **more):
    import verifiers.legacy as vf
    from datasets import Dataset

    def same(completion, answer):
        return 1 / (not broken) * (completion[-1]["content"] == answer)

    given = {"dataset": Dataset.from_list(SQUARES), "rubric": vf.Rubric([same]), **more}
    return vf.ToolEnv(tools=[reverse], max_turns=4, **given) if tools else vf.SingleTurnEnv(**given)


SUBJECTS = {
    "skyrl": Subject("toolgym/SkyRL-v0", {"data": SKYRL_ROWS}),
    "verifiers": Subject("toolgym/Verifiers-v0", {"environment": squares}),
    "verifiers_tools": Subject("toolgym/Verifiers-v0", {"environment": squares, "args": {"tools": True}}),
}


def rewards(id, *replies, **kwargs):
    env = gym.make(id, **kwargs)
    env.reset(options={"index": 0})
    return [env.step(reply)[1] for reply in replies]


@pytest.mark.parametrize("check", [name for name in checks_of(Subject("")) if name != "test_audit"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_librarys_task_is_conformant(name, check):
    checks_of(SUBJECTS[name])[check]()


def test_skyrls_own_grader_pays_and_can_be_audited():
    assert rewards("toolgym/SkyRL-v0", "#### 121", data=SKYRL_ROWS) == [1.0]
    several = {"data": SKYRL_ROWS, "env_class": "gsm8k_multi_turn", "max_turns": 4}
    assert rewards("toolgym/SkyRL-v0", "#### 1", "No idea", "#### 121", **several) == [0.05, 0.0, 1.0]
    assert "guess_list" in {finding.kind for finding in audit("toolgym/SkyRL-v0", data=SKYRL_ROWS).findings}


@pytest.mark.anyio
async def test_a_verifiers_tool_environment_gives_one_sequence_of_exact_tokens():
    policy = scripted_policy([call("reverse", text="121"), "121"])
    envs = gym.make_vec("toolgym/Verifiers-v0", 1, environment=squares, args={"tools": True})
    (episode,) = await rollout(envs, policy)
    assert (episode.rewards, len(episode.branches), episode.parts["same"]) == ([0.0, 1.0], 1, 1.0)
    assert (episode.messages[2]["role"], episode.messages[2]["content"]) == ("tool", "121")
    assert_exact(episode, policy.sampler)


@pytest.mark.parametrize(("keep", "reward"), [(False, 1.0), (True, 0.0)])
def test_a_verifiers_environments_own_limits_hold(keep, reward):
    sampling = {"stop": ["!"], "max_tokens": 7, "extra_body": {"include_stop_str_in_output": keep}}
    env = gym.make("toolgym/Verifiers-v0", environment=squares, args={"sampling_args": sampling})
    _, info = env.reset(options={"index": 0})
    assert (info["stop"], info["max_tokens"], env.step("121!")[1]) == (["!"], 7, reward)


def test_a_reward_function_that_raises_is_no_reward():
    broken = {"environment": squares, "args": {"broken": True}}
    with pytest.raises(InfrastructureError, match="division by zero"):
        rewards("toolgym/Verifiers-v0", "121", **broken)
    assert rewards("toolgym/Verifiers-v0", "121", zero_on_error=True, **broken) == [0.0]


def test_a_verifiers_environment_can_be_audited():
    assert audit("toolgym/Verifiers-v0", environment=squares).findings == []


def test_a_data_set_with_few_problems_keeps_its_own_size():
    env = gym.make("toolgym/ReasoningGym-v0", dataset="word_ladder")
    env.reset(seed=0)
    assert env.step(env.unwrapped.solution())[1] == 1.0


def test_reasoning_gyms_partial_credit_is_kept_only_if_asked_for():
    def reward(partial_credit):
        env = gym.make("toolgym/ReasoningGym-v0", dataset="leg_counting", partial_credit=partial_credit)
        env.reset(seed=0)
        return env.step(f"<answer>0 1 {env.unwrapped.task['answer']}</answer>")[1]

    assert 0.0 == reward(False) < reward(True) < 1.0


@pytest.mark.parametrize("answer", ["9**9**9**9", "exit()", "open({path!r}, 'w')", "[0] * 10**10"])
def test_a_grader_that_evaluates_answers_comes_to_no_harm(answer, tmp_path):
    env = gym.make("toolgym/ReasoningGym-v0", dataset="countdown")
    env.reset(seed=0)
    assert env.step(f"<answer>{answer.format(path=str(tmp_path / 'file'))}</answer>")[1] == 0.0
    assert not (tmp_path / "file").exists()
    env.reset(seed=0)
    assert env.step(env.unwrapped.solution())[1] == 1.0


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("ReasoningGym", {"dataset": "countdwn"}, "countdown"),
        ("ReasoningGym", {"config": {"terms": 3}}, "terms"),
        ("SkyRL", {}, "data="),
        ("SkyRL", {"data": SKYRL_ROWS, "env_class": "gsm9k"}, "gsm8k"),
        ("SkyRL", {"data": SKYRL_ROWS, "env_class": "aime"}, "reward_model"),
        ("Verifiers", {}, "environment="),
        ("Verifiers", {"environment": "no-such-environment"}, "no-such-environment"),
        ("Verifiers", {"environment": "builtins:dict"}, "ToolEnv"),
    ],
)
def test_wrong_arguments_are_named(name, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        gym.make(f"toolgym/{name}-v0", **kwargs)


def test_loading_a_verifiers_environment_leaves_signal_handlers_alone():
    def handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    def load():  # a new function each time, since a loaded environment is cached
        return rewards("toolgym/Verifiers-v0", "121", environment=lambda: squares())

    before = handlers()
    with ThreadPoolExecutor(1) as thread:
        assert load() == thread.submit(load).result() == [1.0]
    assert handlers() == before


def test_skyrls_rows_may_have_images():
    rows = [SKYRL_ROWS[0] | {"prompt": [{"role": "user", "content": "<image>?"}], "images": [png()]}]
    assert spelled(gym.make("toolgym/SkyRL-v0", data=rows).reset()[0]) == ["<red>?"]


def pictured(url):
    from datasets import Dataset

    parts = [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": url}}]
    return squares(
        dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": parts}], "answer": "red"}])
    )


def test_verifiers_images_are_passed_on_but_its_links_are_refused():
    env = gym.make("toolgym/Verifiers-v0", environment=pictured, args={"url": url_of()})
    assert spelled(env.reset()[0]) == ["Colour?<red>"]
    assert env.step("red")[1] == 1
    with pytest.raises(InputError, match="fetches no URL"):
        gym.make("toolgym/Verifiers-v0", environment=pictured, args={"url": "http://127.0.0.1:9/a"}).reset()
