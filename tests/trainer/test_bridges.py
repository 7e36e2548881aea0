"""Tasks under the real TRL and skyrl-gym, and as verl's rows."""

import gymnasium as gym
import pyarrow.parquet
import pytest
import skyrl_gym

from learning import Talk
from support import call, exact, reverse
from toolgym import InfrastructureError, InputError, register
from toolgym_trainer.bridges import compute_score, export_rows, register_with_skyrl, trl_arguments

WORDS = [{"question": f"Say w{n} backwards.", "answer": f"w{n}"[::-1]} for n in range(20)]

register("test/Words-v0", data=WORDS, verifier=exact, tools=[reverse])
register("test/Outage-v0", data=WORDS, verifier=lambda response, task: 1 / 0)
register("test/Talks-v0", type("Patient", (Talk,), {"hears_cut_off_replies": True}), rows=20)


def rows_of(task, folder, layout, split="train", **more):
    export_rows(task, folder, layout, **more)
    return pyarrow.parquet.read_table(folder / f"{split}.parquet").to_pylist()


def trl_trainer(model, task, out):
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        out,
        max_steps=1,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=40,
        learning_rate=0.01,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
    )
    return GRPOTrainer(model, args=config, **trl_arguments(task))


def test_trl_takes_a_step_on_the_models_own_tokens_of_several_turns(tiny_model, tmp_path):
    trainer = trl_trainer(tiny_model("llama"), "test/Talks-v0", tmp_path)
    played, play = [], trainer.rollout_func
    trainer.rollout_func = lambda *arguments: played.append(play(*arguments)) or played[-1]
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    (batch,), decode = played, trainer.processing_class.decode
    assert trainer.state.log_history[0]["reward"] == pytest.approx(sum(batch["episode_reward"]) / 8)
    assert (trainer.model.lm_head.weight != before).any()
    context = [
        decode([token for token, own in zip(tokens, mask, strict=True) if not own])
        for tokens, mask in zip(batch["completion_ids"], batch["env_mask"], strict=True)
    ]
    assert "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n" * 2 in context
    prompts = [*map(decode, batch["prompt_ids"])]
    assert (len({*prompts[:4]}), len({*prompts})) == (1, 2)


def test_an_outage_under_trl_is_no_reward(tiny_model, tmp_path):
    with pytest.raises(InfrastructureError, match="division by zero"):
        trl_trainer(tiny_model("talker"), "test/Outage-v0", tmp_path).train()


def skyrl_env(row):
    """As SkyRL's generator makes it."""
    register_with_skyrl()
    extras = {key: value for key, value in row.items() if key not in ("prompt", "env_class")}
    return skyrl_gym.make(row["env_class"], env_config=None, extras=extras)


def test_skyrl_plays_a_task_with_its_tools(tmp_path):
    row = rows_of("test/Words-v0", tmp_path, "skyrl")[3]
    env = skyrl_env(row)
    prompt, _ = env.init(row["prompt"])
    assert (prompt, '"name": "reverse"' in prompt[0]["content"]) == (row["prompt"], True)
    step = env.step(call("reverse", text="xyz"))
    assert (step["done"], step["reward"], step["observations"][0]["role"]) == (False, 0.0, "user")
    assert "zyx" in step["observations"][0]["content"]
    step = env.step(row["reward_spec"]["ground_truth"])
    assert (step["done"], step["reward"], env.get_metrics()["tool_calls"]) == (True, 1.0, 1)
    env.close()


def test_skyrls_episodes_of_one_row_do_not_share_a_state(tmp_path):
    row = rows_of("toolgym/TicTacToe-v0", tmp_path, "skyrl", tasks=1, test_tasks=1)[0]
    envs = [skyrl_env(row) for _ in range(2)]
    square = row["prompt"][-1]["content"][-2]
    for env in envs:
        env.init(row["prompt"])
    first, second = (env.step(square) for env in envs)
    assert (first, first["done"]) == (second, False)


def test_a_row_whose_task_has_changed_is_refused(tmp_path):
    row = rows_of("test/Words-v0", tmp_path, "skyrl")[0]
    with pytest.raises(InputError, match="export the rows again"):
        skyrl_env(row).init([{"role": "user", "content": "Say something else."}])
    with pytest.raises(InputError, match="toolgym_format 2"):
        compute_score("", "", "", row["extra_info"] | {"toolgym_format": 2})


@pytest.mark.parametrize("split", ["train", "test"])
def test_verls_reward_function_is_the_tasks_verifier(tmp_path, split):
    for row in rows_of(
        "toolgym/Math-v0", tmp_path, "verl", split, kwargs={"level": 1}, tasks=4, test_tasks=4
    ):
        truth = row["reward_model"]["ground_truth"]
        given = {"data_source": row["data_source"], "ground_truth": truth, "extra_info": row["extra_info"]}
        assert compute_score(solution_str=rf"\boxed{{{truth}}}", **given) == 1.0
        assert compute_score(solution_str=rf"\boxed{{{truth} + 1}}", **given) == 0.0
    again = gym.make("toolgym/Math-v0", data=tmp_path / f"{split}.parquet")
    assert again.reset(options={"index": 3})[0] == row["prompt"]


def test_verls_reward_function_raises_an_outage(tmp_path):
    with pytest.raises(InfrastructureError):
        compute_score("", "x", "", rows_of("test/Outage-v0", tmp_path, "verl")[0]["extra_info"])


def test_the_exported_splits_share_no_row(tmp_path):
    train, test = (rows_of("test/Words-v0", tmp_path / split, "verl", split) for split in ("train", "test"))
    assert sorted(row["extra_info"]["index"] for row in train + test) == [*range(20)]
    with pytest.raises(InputError, match="not an empty folder"):
        export_rows("test/Words-v0", tmp_path, "verl")
    with pytest.raises(InputError, match="grades one reply"):
        export_rows("toolgym/FrozenLake-v0", tmp_path / "new", "verl")
    with pytest.raises(InputError, match="fixed opponents"):
        export_rows("toolgym/TicTacToe-v0", tmp_path / "new", "skyrl", kwargs={"opponent": "self"})
