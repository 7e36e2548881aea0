"""The real SDK's training calls, against transformers, peft and torch."""

import math

import numpy as np
import pytest
import tinker
import torch
from peft import PeftModel
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker_cookbook.weights import download
from transformers import AutoModelForCausalLM

from serving import learn, logprobs_of, shifted

TOKENS = [(7 * n * n + 3) % 250 for n in range(14)]
RANDOM = np.random.default_rng(0)
ADVANTAGES = np.r_[np.zeros(4), RANDOM.normal(size=9)].astype(np.float32)
NOISE = RANDOM.normal(size=13).astype(np.float32)
MASK = np.r_[np.zeros(3), np.ones(10)].astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")


def twin_of(client, server, folder):
    """The client's adapter under peft, by way of the cookbook's encrypted download."""
    download(tinker_path=client.save_state(folder.name).result().path, output_dir=str(folder))
    return PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(server.model), folder, is_trainable=True
    )


def twins_logprobs(twin, tokens=TOKENS):
    return twin(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def trained(twin):
    return [parameter for parameter in twin.parameters() if parameter.requires_grad]


def gspo(p, q, low, high):
    ratio = (((p - q) * torch.tensor(MASK)).sum() / MASK.sum()).exp().detach() * (p - p.detach()).exp()
    return -torch.minimum(ratio * torch.tensor(ADVANTAGES), ratio.clamp(low, high) * torch.tensor(ADVANTAGES))


FORMULAS = [
    ("cross_entropy", {}, lambda p, q, a: -a * p),
    ("importance_sampling", {}, lambda p, q, a: -(p - q).exp() * a),
    ("ppo", {}, lambda p, q, a: -torch.minimum((p - q).exp() * a, (p - q).exp().clamp(0.8, 1.2) * a)),
    (
        "ppo",
        {"clip_low_threshold": 0.5, "clip_high_threshold": 2},
        lambda p, q, a: -torch.minimum((p - q).exp() * a, (p - q).exp().clamp(0.5, 2) * a),
    ),
    ("cispo", {}, lambda p, q, a: -(p - q).exp().clamp(0, 4).detach() * p * a),
    ("cispo", {"clip_high_threshold": math.inf}, lambda p, q, a: -(p - q).exp().detach() * p * a),
    ("stable_reinforce", {"kl_coeff": 0}, lambda p, q, a: -(p - q).exp().clamp(0, 4).detach() * p * a),
    ("dro", {"beta": 0.3}, lambda p, q, a: -p * a + 0.3 * (p - q) ** 2 / 2),
    ("gspo", {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}, lambda p, q, a: gspo(p, q, 0.9, 1.1)),
    ("gspo", {"clip_low_threshold": 0.1, "clip_high_threshold": 9}, lambda p, q, a: gspo(p, q, 0.1, 9)),
]


def test_each_loss_and_its_gradient_match_its_formula(new_client, server, tmp_path):
    client = new_client()
    learn(client, TOKENS)
    twin = twin_of(client, server, tmp_path)
    for name, config, formula in FORMULAS:
        twin.zero_grad()
        current = twins_logprobs(twin)
        sampled = current.detach() + torch.tensor(NOISE)
        (expected := 2 * formula(current, sampled, torch.tensor(ADVANTAGES)).sum()).backward()
        inputs = {
            "weights": ADVANTAGES,
            "advantages": ADVANTAGES,
            "logprobs": sampled,
            "sequence_ratio_mask": MASK,
        }
        data = [shifted(TOKENS, **inputs)] * 2
        for output in (
            client.forward(data, name, config).result(),
            client.forward_backward(data, name, config).result(),
        ):
            assert output.metrics["loss:sum"] == pytest.approx(expected.item(), rel=1e-4), name
            assert output.loss_fn_outputs[1]["logprobs"].tolist() == pytest.approx(current.tolist(), abs=1e-4)
        norm = client.optim_step(tinker.AdamParams(learning_rate=0)).result().metrics["grad_norm"]
        assert norm == pytest.approx(math.hypot(*(each.grad.norm() for each in trained(twin))), rel=1e-4), (
            name
        )
    client.forward(data, "stable_reinforce").result()
    assert server.log.read_text().count("cispo stands in") == 1


def test_a_step_is_torchs_adamw_with_every_setting(new_client, server, tmp_path):
    client = new_client()
    twin = twin_of(client, server, tmp_path)
    adam = torch.optim.AdamW(trained(twin), lr=0.02, betas=(0.5, 0.7), eps=1e-3, weight_decay=0.9)
    settings = {"learning_rate": 0.02, "beta1": 0.5, "beta2": 0.7, "eps": 1e-3, "weight_decay": 0.9}
    for _ in range(3):
        client.forward_backward([shifted(TOKENS)], "cross_entropy")
        client.optim_step(tinker.AdamParams(**settings, grad_clip_norm=0.1))
        adam.zero_grad()
        (-twins_logprobs(twin).sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained(twin), 0.1)
        adam.step()
    assert logprobs_of(client, TOKENS) == pytest.approx(twins_logprobs(twin).tolist(), abs=1e-3)


def test_one_call_its_pieces_and_a_custom_loss_give_one_update(new_client):
    data = [
        shifted([n % 250, n // 250, 9], weights=[0.5, 1.0]) for n in range(1100)
    ]  # which the SDK cuts in two
    clients = whole, pieces, custom = new_client(), new_client(), new_client()
    assert len(whole.forward_backward(data, "cross_entropy").result().loss_fn_outputs) == 1100
    for start in (0, 400, 800):
        pieces.forward_backward(data[start : start + 400], "cross_entropy")
        pieces.forward(data[:3], "cross_entropy")
    custom.forward_backward_custom(
        data, lambda _, found: (-sum(0.5 * each[0] + each[1] for each in found), {})
    )
    for client in clients:
        client.optim_step(tinker.AdamParams(learning_rate=0.01, eps=1.0))
    first, *others = (logprobs_of(client, TOKENS) for client in clients)
    assert others == [pytest.approx(first, abs=1e-4)] * 2
    assert logprobs_of(new_client(), TOKENS) != pytest.approx(first, abs=1e-2)


def test_several_targets_for_each_token_come_dense_or_sparse(new_client, server):
    targets, weights = torch.zeros(13, 6, dtype=torch.int64), torch.zeros(13, 6)
    targets[5, :2], weights[5, :2] = torch.tensor([8, 9]), torch.tensor([0.25, 0.75])
    logits = AutoModelForCausalLM.from_pretrained(server.model)(torch.tensor([TOKENS[:-1]])).logits[0]
    expected, client = logits.log_softmax(-1).gather(1, targets).detach(), new_client()
    for form in (torch.Tensor.numpy, torch.Tensor.clone):
        datum = tinker.Datum(
            tinker.ModelInput.from_ints(TOKENS[:-1]),
            {"target_tokens": form(targets), "weights": form(weights)},
        )
        output = client.forward_backward([datum, shifted(TOKENS, weights=[0] * 13)], "cross_entropy").result()
        assert output.loss_fn_outputs[0]["logprobs"].to_numpy() == pytest.approx(expected.numpy(), abs=1e-4)
        assert output.metrics["loss:sum"] == pytest.approx(-(expected * weights).sum().item(), rel=1e-4)
    assert datum.loss_fn_inputs["weights"].sparse_crow_indices


def test_the_seed_the_rank_and_the_flags_are_honoured(new_client, server, tmp_path):
    def matrices(name, **kwargs):
        twin = twin_of(new_client(**kwargs), server, tmp_path / name)
        return {key.split(".")[-4]: each.tolist() for key, each in twin.named_parameters() if "lora_A" in key}

    assert matrices("a") == matrices("b") != matrices("c", seed=1)
    assert matrices("d", seed=None) != matrices("e", seed=None)
    assert matrices("f", train_attn=False, train_unembed=False).keys() == {
        "gate_proj",
        "up_proj",
        "down_proj",
    }
    assert matrices("g", train_mlp=False).keys() == {"q_proj", "k_proj", "v_proj", "o_proj", "lm_head"}
    assert len(matrices("h", rank=7)["lm_head"]) == 7


@pytest.mark.parametrize(
    ("datum", "loss", "config", "message"),
    [
        (shifted([1, 2, 999]), "cross_entropy", {}, "datum 1: a target is outside the vocabulary"),
        (shifted([-1, 2, 3]), "cross_entropy", {}, "datum 1 has a token outside"),
        (shifted([1] * 2000), "cross_entropy", {}, "has 1999 tokens, and the model takes 1 to 1024"),
        (shifted([1, 2, 3], weights=[1]), "cross_entropy", {}, r"datum 1: weights must be .* \[2\]"),
        (shifted([1, 2, 3], weights=[1, math.nan]), "cross_entropy", {}, "weights must be finite"),
        (shifted([1]), "cross_entropy", {}, "target_tokens must be integers"),
        (shifted([1, 2], weight=[0]), "cross_entropy", {}, "has weight, which this loss does not take"),
        (shifted([1, 2]), "ppo", {"clip_low_threshold": 2, "clip_high_threshold": 1}, "is above"),
        (shifted([1, 2]), "ppo", {}, "lacks logprobs"),
        (shifted([1, 2]), "cross_entropy", {"beta": 1}, "has no setting beta"),
        (shifted([1, 2]), "dro", {"beta": "high"}, "must be a finite number"),
        (shifted([1, 2]), "stable_reinforce", {"kl_coeff": 0.1}, "has no kl_coeff"),
        (shifted([1, 2]), "math:fsum", {}, "there is no loss math:fsum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_datum_fails_that_request_alone(new_client, datum, loss, config, message):
    client, other = new_client(), new_client()
    failing = client.forward_backward([shifted(TOKENS), datum], loss, config)
    assert learn(client, TOKENS).metrics == pytest.approx(learn(other, TOKENS).metrics)
    with pytest.raises(tinker.RequestFailedError, match=message) as caught:
        failing.result()
    assert caught.value.category == "user"


def test_what_cannot_be_served_is_refused_by_name(new_client, service):
    with pytest.raises(tinker.RequestFailedError, match="this server has the model"):
        service.create_lora_training_client("Qwen/Qwen3-8B").result()
    with pytest.raises(tinker.RequestFailedError, match="--max-rank, 256, not 257"):
        new_client(rank=257)
    with pytest.raises(tinker.RequestFailedError, match="only optimizer is AdamW"):
        new_client(optimizer=tinker.types.DimuonOptimizerConfig())
    client = new_client()
    with pytest.raises(tinker.RequestFailedError, match="only optimizer is AdamW"):
        client.optim_step(tinker.types.DimuonParams(learning_rate=0.1)).result()
    with pytest.raises(tinker.RequestFailedError, match="learning_rate cannot be -1"):
        client.optim_step(tinker.AdamParams(learning_rate=-1)).result()
    with pytest.raises(tinker.RequestFailedError, match="learning_rate"):
        client.optim_step(tinker.AdamParams(learning_rate=math.nan)).result()
    assert learn(client, TOKENS).metrics["grad_norm"] > 0


def test_calls_run_once_and_in_the_order_of_their_numbers(new_client, server):
    client, orderly = new_client(), new_client()

    def gradient(number):
        content = tinker.types.ForwardBackwardInput([shifted(TOKENS)], "cross_entropy")
        message = forward_backward_request_to_proto(
            tinker.types.ForwardBackwardRequest(content, client.model_id, number)
        )
        return http.post("forward_backward", content=message.SerializeToString()).json()

    def step():
        body = {
            "model_id": client.model_id,
            "seq_id": 3,
            "adam_params": {"learning_rate": 0.01},
            "from_a_newer_sdk": 1,
        }
        return http.post("optim_step", json=body).json()

    with server.http() as http:
        tries = [step(), gradient(2), gradient(2), step(), gradient(1)]
        result = http.post("retrieve_future", json=tries[0]).json()
        assert (tries[0], tries[1], gradient(1)) == (step(), tries[2], tries[4])
        assert http.post("retrieve_future", json=tries[0]).json() == result
    assert result["metrics"]["grad_norm"] == pytest.approx(2 * learn(orderly, TOKENS).metrics["grad_norm"])
    client._request_id_counter = client._turn_counter = 3
    assert logprobs_of(client, TOKENS) == pytest.approx(logprobs_of(orderly, TOKENS), abs=1e-4)
