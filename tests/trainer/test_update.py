"""Minibatches, schedules, averages, corrections and entropy, against numbers worked by hand."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from by_hand import Recorder, branch, episode
from learning import assert_alike, family, flat, gradients_of, metrics_of, moving, step_and_read_gradients
from sampling import sample
from support import stock_model
from toolgym import InputError
from toolgym_trainer import LoraParams, load_recipe, make_backend, train
from toolgym_trainer.algorithms import advantages, losses
from toolgym_trainer.algorithms.schedule import adam_at
from toolgym_trainer.algorithms.update import Updater
from toolgym_trainer.backends.trainable import TrainableModel
from toolgym_trainer.diagnostics.dry_run import dry_run
from toolgym_trainer.modeling import logits
from toolgym_trainer.run.folder import RunFolder
from toolgym_trainer.samplers.engine.request import Request

pytestmark = pytest.mark.anyio

AVERAGES = ("tokens", "episodes", "prompts", "fixed")


def groups_of(*lengths_and_rewards):
    """Each argument is a group: pairs of a number of sampled tokens and a reward."""
    return [
        episode([reward], branch([group + 1, *[place + 9] * length], [*range(1, length + 1)]), group=group)
        for group, pairs in enumerate(lengths_and_rewards)
        for place, (length, reward) in enumerate(pairs)
    ]


def test_batch_advantages_are_centred_by_group_and_scaled_by_the_step():
    # Centred, they are -1, 1, -7 and 7, whose variance is 25.
    assert advantages.batch([[0, 2], [0, 14]]) == [[-0.2, 0.2], [-1.4, 1.4]]
    assert advantages.batch([[3, 3], [1]]) == [[0, 0], [0]]


def test_dppo_drops_a_token_whose_probability_moved_too_far_its_own_way():
    now, then = torch.tensor([0.9, 0.9, 0.3, 0.3, 0.1]), torch.tensor([0.6, 0.6, 0.6, 0.6, 0.001])
    current, signs = now.log().requires_grad_(), torch.tensor([1.0, -1, -1, 1, 1])
    (found := losses.dppo(current, then.log(), signs)).backward()
    assert (found.item(), current.grad.tolist()) == (
        pytest.approx(-99),
        pytest.approx([0, 1.5, 0, -0.5, -100]),
    )
    clipped = losses.clipped_tokens("dppo", {}, now.log().tolist(), then.log().tolist(), signs.tolist())
    assert clipped == [True, False, True, False, False]


@pytest.mark.parametrize("name", ["ppo", "gspo", "dppo"])
@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_that_count_as_clipped_are_those_with_no_gradient(name, seed):
    current, old, signs = torch.rand(3, 50, generator=torch.Generator().manual_seed(seed))
    current, old, signs = current.log().requires_grad_(), old.log(), signs - 0.5
    losses.LOSSES[name](current, old, signs).backward()
    assert (
        losses.clipped_tokens(name, {}, current.tolist(), old.tolist(), signs.tolist())
        == (current.grad == 0).tolist()
    )


async def test_scalerl_averages_by_prompt_without_the_tied_groups(recipe):
    episodes = groups_of([(1, 0), (3, 2)], [(9, 1), (9, 1)], [(1, 0), (1, 14)])
    await Updater(recipe("algorithm=scalerl"), model := Recorder()).update(episodes)
    assert model.inputs("advantages") == [[-0.2 / 8], [0.2 / 8] * 3, [-1.4 / 4], [1.4 / 4]]


async def test_each_epoch_deals_whole_groups_into_minibatches_that_are_averaged_apart(recipe):
    episodes = groups_of(*[[(number + 1, 0), (1, 1)] for number in range(6)])
    settings = recipe("tasks_per_step=6", "algorithm.minibatches=3", "algorithm.epochs=2")
    await Updater(settings, model := Recorder()).update(episodes, 1)
    dealt = [[datum.tokens[0] for datum in data] for data in model.updates]
    assert [sorted(flat(epoch)) for epoch in (dealt[:3], dealt[3:])] == [sorted([*range(1, 7)] * 2)] * 2
    assert ([len({*each}) for each in dealt], dealt[:3] == dealt[3:]) == ([2] * 6, False)
    assert [sum(flat(each.inputs["weights"] for each in data)) for data in model.updates] == pytest.approx(
        [1] * 6
    )
    assert {value for data in model.updates for each in data for value in each.inputs["logprobs"]} == {-1.0}


async def test_staleness_counts_steps_however_many_updates_each_has(recipe):
    updater = Updater(recipe("algorithm.epochs=3"), Recorder())
    for _ in range(2):
        await updater.update(groups_of([(1, 0), (1, 1)]))
    aged = episode([1.0], dataclasses.replace(branch([1] * 5, [1, 2, 3, 4]), versions=[0, 2, 3, 6]))
    assert updater.staleness([aged]) == [2, 2, 1, 0]


@pytest.mark.parametrize(
    ("learner", "factor"), [(-5.5 + math.log(1.5), 1.5), (-1.0, 2), (-5.5 - math.log(4), 0.25)]
)
async def test_a_capped_weight_corrects_for_the_sampler_apart_from_the_clip(recipe, learner, factor):
    settings = recipe("algorithm.importance_cap=2", "rollout.staleness=3")
    metrics, _ = await Updater(settings, model := Recorder(learner)).update(groups_of([(1, 0), (1, 1)]))
    assert (model.inputs("advantages"), model.inputs("logprobs")) == (
        [[-factor / 2], [factor / 2]],
        [[learner]] * 2,
    )
    ratio = math.exp(learner + 5.5)
    assert (metrics["clip_fraction"], metrics["sampler_kl"]) == (
        0,
        pytest.approx(ratio - 1 - math.log(ratio)),
    )


async def test_without_that_weight_a_stale_token_is_clipped(recipe):
    metrics, _ = await Updater(recipe("rollout.staleness=3"), Recorder()).update(groups_of([(3, 0), (1, 1)]))
    assert metrics["clip_fraction"] == 1 / 4


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(recipe, schedule, rates):
    settings = recipe(
        "steps=5", "optimizer.learning_rate=1", "optimizer.warmup_steps=2", f"optimizer.schedule={schedule}"
    )
    assert [adam_at(settings, step).learning_rate for step in range(1, 6)] == pytest.approx(rates, abs=1e-4)


async def test_the_overlong_penalty_falls_linearly_across_its_buffer(recipe):
    episodes = groups_of([(16, 1), (18, 1), (24, 1), (2, 1)])
    settings = recipe("algorithm=dr_grpo", "algorithm.overlong_buffer=8", "algorithm.overlong_penalty=2")
    metrics, _ = await Updater(settings, model := Recorder()).update(episodes)
    assert [each.inputs["advantages"][0] * 4 * 24 for each in model.data] == pytest.approx(
        [0.625, 0.125, -1.375, 0.625]
    )
    assert (metrics["overlong_penalty"], {each.reward for each in episodes}) == (-2.5 / 4, {1})


@pytest.mark.parametrize("chunked", [False, True])
async def test_entropy_and_its_gradient_are_stock_torchs(open_backend, tiny_model, monkeypatch, chunked):
    if chunked:
        monkeypatch.setattr(logits, "MAX_LOGITS", 7 * 260)
    data = [
        dataclasses.replace(each, inputs=each.inputs | {"entropy_weights": each.inputs["advantages"]})
        for each in family(count=5)
    ]
    model, stock, expected = await open_backend().open(), stock_model(tiny_model("llama")), []
    output = await model.forward_backward(data, "cross_entropy", temperature=0.7)
    for datum in data:
        tokens, positions = torch.tensor(datum.tokens), torch.tensor(datum.positions)
        policy = torch.distributions.Categorical(logits=stock(tokens[None]).logits[0, positions - 1] / 0.7)
        weights, bonuses = (torch.tensor(datum.inputs[key]) for key in ("weights", "entropy_weights"))
        (-policy.log_prob(tokens[positions]) @ weights - policy.entropy() @ bonuses).backward()
        expected += policy.entropy().tolist()
    assert flat(output.entropies) == pytest.approx(expected, abs=1e-4)
    assert_alike(
        moving(gradients_of(model)),
        moving({name: each.grad for name, each in stock.named_parameters()}),
        1e-4,
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["rollout.staleness=0"], "ppo"),
        ([], "dppo"),
        (["algorithm.loss=ppo"], "ppo"),
        (["algorithm.loss_settings.clip_high_threshold=1.2"], "ppo"),
        (["algorithm.importance_cap=2"], "ppo"),
        (["algorithm=ppo"], "ppo"),
        (["algorithm=cispo"], "cispo"),
    ],
)
def test_stale_tokens_get_dppo_unless_the_recipe_chose(recipe, tmp_path, monkeypatch, overrides, expected):
    losses, run = set(), TrainableModel.forward_backward

    def spy(model, data, loss, *others, **keywords):
        losses.add(loss)
        return run(model, data, loss, *others, **keywords)

    monkeypatch.setattr(TrainableModel, "forward_backward", spy)
    train(recipe("rollout.staleness=4", *overrides), tmp_path)
    assert (losses, load_recipe(tmp_path / "config.yaml").algorithm.loss) == ({expected}, expected)


@pytest.mark.parametrize(("first", "then", "expected"), [(0, 4, "ppo"), (4, 0, "dppo"), (4, 4, "dppo")])
def test_a_resumed_run_keeps_its_loss_whatever_its_staleness(recipe, tmp_path, caplog, first, then, expected):
    train(recipe(f"rollout.staleness={first}", "steps=1"), tmp_path)
    assert dry_run(recipe(f"rollout.staleness={then}", "steps=2"), RunFolder(tmp_path)).episodes
    train(recipe(f"rollout.staleness={then}", "steps=2"), tmp_path, resume=True)
    assert load_recipe(tmp_path / "config.yaml").algorithm.loss == expected
    assert ("no gradient" in caplog.text) == (expected == "ppo")


def test_a_token_that_a_model_rules_out_leaves_the_entropy_finite():
    values = torch.tensor([[0.0, -torch.inf, 0.0]], requires_grad=True)
    scores = logits.target_scores(values, np.array([0]), np.array([0]), 1)
    scores.sum().backward()
    assert (scores[0].tolist(), values.grad[0].tolist()) == (
        pytest.approx([-math.log(2), math.log(2)]),
        [0.5, 0, -0.5],
    )


def test_an_entropy_bonus_raises_the_entropy_even_when_every_group_ties(recipe, tmp_path):
    train(recipe("algorithm.entropy_bonus=0.1", "steps=4", "eval.tasks=1", task="test/Tied-v0"), tmp_path)
    lines = metrics_of(tmp_path)
    assert lines[0]["true_entropy"] == pytest.approx(lines[0]["entropy"], rel=0.1)
    assert lines[0]["true_entropy"] + 0.05 < lines[-1]["true_entropy"] < math.log(260)


@pytest.mark.slow
async def test_every_loss_and_average_gives_one_gradient_however_the_batch_is_cut(
    recipe, tiny_model, tmp_path
):
    episodes = [
        episode([number % 3], branch(datum.tokens, datum.positions), group=number // 4)
        for number, datum in enumerate(family())
    ]
    places = ("local", {}), ("local", {"micro_batch_tokens": 20}), ("fsdp", {"micro_batch_tokens": 45})
    backends = [
        make_backend(name, tiny_model("llama"), {"device": "cpu", **kwargs}) for name, kwargs in places
    ]
    cases = [f"algorithm.loss={name}" for name in losses.LOSSES if name != "cross_entropy"]
    cases += [f"algorithm.average={name}" for name in AVERAGES]
    cases += ["algorithm=scalerl", "algorithm.importance_cap=2", "algorithm.entropy_bonus=0.5"]
    try:
        models = [await backend.open() for backend in backends]
        for case in cases:
            results = []
            for model in models:

                async def keep_the_gradients(adam):
                    return 0.0

                model.optim_step = keep_the_gradients
                metrics, _ = await Updater(recipe(case, "rollout.staleness=1"), model).update(episodes)
                del model.optim_step
                metrics = {key: value for key, value in metrics.items() if value is not None}
                results.append((metrics, (await step_and_read_gradients(model, tmp_path))[1]))
            for metrics, gradients in results[1:]:
                assert metrics == pytest.approx(results[0][0], rel=1e-3, abs=1e-5), case
                assert_alike(gradients, results[0][1], 1e-3)
    finally:
        for backend in backends:
            await backend.close()


def test_clipping_begins_with_a_steps_second_update(recipe, tmp_path):
    settings = "steps=1", "eval.tasks=1", "env.unfinished=grade", "optimizer.learning_rate=0.03"
    for epochs in (1, 3):
        train(recipe(*settings, f"algorithm.epochs={epochs}"), tmp_path / str(epochs))
    (once,), (thrice,) = metrics_of(tmp_path / "1"), metrics_of(tmp_path / "3")
    assert (once["clip_fraction"], thrice["clip_fraction"] > 0.1, thrice["logprob_gap_max"] < 1e-4) == (
        0,
        True,
        True,
    )
    assert (once["learning_rate"], once["longest_episode"] <= 24, 0 <= once["cut_off"] < 1) == (
        0.03,
        True,
        True,
    )
    seconds = once["sample_seconds"] + once["learn_seconds"]
    assert once["tokens_per_second"] == pytest.approx(16 * once["sampled_tokens"] / seconds)


def seen_gap(current, logprobs, advantages):
    return -(current * advantages).sum(), {"gap": (current - logprobs).abs(), "sequences": 1}


@pytest.mark.parametrize("bfloat16", [False, True])
def test_in_bfloat16_a_loss_sees_the_samplers_own_logprobs(recipe, tmp_path, monkeypatch, bfloat16):
    monkeypatch.setitem(losses.LOSSES, "own", seen_gap)
    append = Request.append  # a tiny model's sampler may round exactly as its learner does
    monkeypatch.setattr(Request, "append", lambda own, token, logprob: append(own, token, logprob - 0.01))
    settings = (
        "algorithm.loss=own",
        f"backend.kwargs.bfloat16={bfloat16}",
        "backend.kwargs.micro_batch_tokens=64",
    )
    train(recipe(*settings, "steps=1", "eval.tasks=1"), tmp_path)
    (line,) = metrics_of(tmp_path)
    assert line["loss_metrics"] == {
        "gap": pytest.approx(line["logprob_gap"] * bfloat16, rel=1e-3),
        "sequences": 1,
    }
    assert line["logprob_gap"] > 0.005


@pytest.mark.parametrize("lora", [None, LoraParams(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("float32_logits", [False, True])
async def test_logits_can_stay_in_float32(open_backend, lora, float32_logits):
    model, seen = await open_backend(bfloat16=True, float32_logits=float32_logits).open(lora), set()
    model._learner._network.module.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    await sample(model)
    await model.forward_backward(family(), "cross_entropy")
    assert seen == {torch.float32 if float32_logits else torch.bfloat16}


def with_a_penalty(current, advantages, weights, entropy, reference_logprobs):
    """GRPO's original KL term, and an entropy bonus."""
    log_ratio = reference_logprobs - current
    penalty = log_ratio.exp() - log_ratio - 1
    return (weights * (penalty - 0.1 * entropy) - advantages * current).sum(), {"k3": penalty, "h": entropy}


@pytest.mark.parametrize("lora", ["lora=null", "lora.rank=4"])
def test_a_loss_can_ask_for_the_entropy_and_the_references_logprobs(recipe, tmp_path, monkeypatch, lora):
    monkeypatch.setattr(losses, "own", with_a_penalty, raising=False)
    train(
        recipe(f"algorithm.loss={losses.__name__}:own", lora, "eval.tasks=1", task="test/Tied-v0"), tmp_path
    )
    first, second = (line["loss_metrics"] | line for line in metrics_of(tmp_path))
    assert (first["k3"] < 1e-8, second["k3"] > 1e-5) == (True, True)
    assert first["h"] == pytest.approx(first["true_entropy"])


def last_token_only(groups, episodes):
    counts = [[sum(len(own.positions) for own in each.branches) for each in group] for group in episodes]
    return [
        [[0] * (count - 1) + [reward] for reward, count in zip(*pair, strict=True)]
        for pair in zip(groups, counts, strict=True)
    ]


async def test_an_estimator_can_ask_for_the_episodes_and_value_each_token(recipe, monkeypatch):
    monkeypatch.setitem(advantages.ESTIMATORS, "own", last_token_only)
    episodes = [
        episode([4.0], branch([1, 2], [1]), branch([1, 2, 3], [1, 2])),
        episode([8.0], branch([1, 2], [1])),
    ]
    await Updater(recipe("algorithm.advantages=own"), model := Recorder()).update(episodes)
    assert model.inputs("advantages") == [[0, 1], [2]]
    monkeypatch.setitem(advantages.ESTIMATORS, "own", lambda groups: [[[1, 2], 3]])
    with pytest.raises(InputError, match="one for each of that episode's sampled tokens"):
        await Updater(recipe("algorithm.advantages=own"), model).update(episodes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.minibatches=3", "at most a step's 2 groups"),
        ("algorithm.overlong_buffer=25", "limit of 24 tokens"),
        ("algorithm.overlong_penalty=2", "needs algorithm.overlong_buffer"),
        ("algorithm=sft algorithm.episodes=x algorithm.retire_at=1", "retire_at does not apply"),
        ("optimizer.schedule=cos", "optimizer.schedule should be 'constant', 'linear' or 'cosine'"),
        ("env.max_thinking_tokens=24", "leave room for an answer"),
        ("eval.samples=4", "set eval.temperature"),
        ("eval.sets.a.id=x eval.sets.a.kwarg=1", "did you mean eval.sets.a.kwargs"),
        ("eval.sets.a/b.id=x", "only letters"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe(*overrides.split())
