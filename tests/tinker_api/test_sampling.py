"""The real SDK's sampling calls, and OpenAI's client, against transformers."""

import pickle

import anthropic
import numpy as np
import openai
import pytest
import tinker
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import KEY, learn, logprobs_of, shifted
from support import call
from toolgym_trainer.modeling.pretrained import inspect_model

TOKENS = [*range(60, 72)]
PROMPT = tinker.ModelInput.from_ints(TOKENS)


@pytest.fixture
def base(server, service):
    return service.create_sampling_client(base_model=server.model).result()


@pytest.fixture
def distributions(server):
    module = AutoModelForCausalLM.from_pretrained(server.model)
    return lambda tokens, temperature=1: (
        (module(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1).detach()
    )


def sample(sampler, count=1, **params):
    return (
        sampler.sample(PROMPT, count, tinker.SamplingParams(**{"max_tokens": 8, "seed": 0, **params}))
        .result()
        .sequences
    )


def scores(sampler):
    return sampler.compute_logprobs(PROMPT).result()[1:]


def test_every_kind_of_logprob_matches_transformers(base, distributions):
    targets = torch.full((11, 5), -1)
    targets[4, 1], targets[9, 3] = 0, 200
    for form in (
        tinker.TensorData.from_torch(targets),
        tinker.TensorData.from_torch_sparse(targets, pad_value=-1),
    ):
        extras = {"topk_prompt_logprobs": 3, "topk_sample_logprobs": 2, "prompt_alt_tokens_k": 4}
        params = tinker.SamplingParams(max_tokens=6, temperature=0.7, seed=1)
        result = base.sample(PROMPT, 2, params, True, target_prompt_logprobs=form, **extras).result()
        asked = result.target_prompt_logprobs
        assert asked.sparse_col_indices == form.sparse_col_indices
        expected = distributions(TOKENS)[:-1]
        assert asked.to_torch()[[4, 9], [1, 3]] == pytest.approx(expected[[4, 9], [0, 200]], abs=1e-3)
    assert (result.prompt_logprobs[0], result.topk_prompt_logprobs[0]) == (None, None)
    assert result.prompt_logprobs[1:] == pytest.approx(expected[range(11), TOKENS[1:]].tolist(), abs=1e-3)
    assert (result.topk_prompt_logprobs_np.token_ids[1:] == expected.topk(3).indices.numpy()).all()
    assert result.topk_prompt_logprobs_np.logprobs[1:] == pytest.approx(
        expected.topk(3).values.numpy(), abs=1e-3
    )
    drawn = result.prompt_alt_tokens
    tempered = distributions(TOKENS, 0.7)[:-1].gather(1, drawn.tokens.to_torch())
    assert drawn.logprobs.to_numpy() == pytest.approx(tempered.numpy(), abs=1e-3)
    for sequence in result.sequences:
        expected = distributions(TOKENS + sequence.tokens, 0.7)[11:-1]
        assert sequence.logprobs == pytest.approx(expected[range(6), sequence.tokens].tolist(), abs=1e-3)
        assert sequence.topk_logprobs_np.logprobs == pytest.approx(expected.topk(2).values.numpy(), abs=1e-3)
    assert len(base.compute_logprobs(tinker.ModelInput.from_ints([5] * 1024)).result()) == 1024
    last = base.compute_logprobs(PROMPT, prompt_logprobs_last_n=2).result()
    assert last == [None] * 10 + [pytest.approx(each, abs=1e-4) for each in result.prompt_logprobs[-2:]]


def test_seeds_stops_and_truncation(base, server):
    def tokens(count=1, **params):
        return [tuple(each.tokens) for each in sample(base, count, **params)]

    assert tokens(4) == tokens(4)
    assert len({*tokens(4), *tokens(4, seed=1), *tokens(seed=None), *tokens(seed=None)}) == 10
    assert tokens(temperature=0) == tokens(top_k=1) == tokens(top_p=1e-50) == tokens(temperature=1e-40)
    (free,), tokenizer = tokens(max_tokens=40, stop=[]), AutoTokenizer.from_pretrained(server.model)
    stop = next(token for token in free[2:] if tokenizer.decode(token).isalnum())
    for form in ([stop], tokenizer.decode(stop), [tokenizer.decode(stop), "never"]):
        (stopped,) = sample(base, max_tokens=40, stop=form)
        assert (tuple(stopped.tokens), stopped.stop_reason) == (free[: free.index(stop) + 1], "stop")
    ended, endless = (
        sample(base, max_tokens=None, temperature=9),
        sample(base, max_tokens=None, temperature=9, stop=[]),
    )
    assert (ended[0].tokens[-1], ended[0].stop_reason) == (tokenizer.eos_token_id, "stop")
    assert (len(endless[0].tokens), endless[0].stop_reason) == (1024 - 12, "length")


def test_frozen_samplers_stay_and_in_flight_ones_follow(new_client, service):
    client = new_client()
    learn(client, TOKENS)
    first = logprobs_of(client, TOKENS)
    frozen = client.save_weights_and_get_sampling_client().result()
    named = service.create_sampling_client(client.save_weights_for_sampler("one").result().path).result()
    following = client.save_weights_and_get_sampling_client(kind="inflight").result()
    before = sample(frozen)[0].logprobs
    learn(client, TOKENS)
    assert scores(following) == pytest.approx(first, abs=1e-4)
    client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert (
        scores(following)
        == pytest.approx(logprobs_of(client, TOKENS), abs=1e-4)
        != pytest.approx(first, abs=0.1)
    )
    for sampler in (frozen, named, pickle.loads(pickle.dumps(frozen))):
        assert scores(sampler) == pytest.approx(first, abs=1e-4)
        assert sample(sampler)[0].logprobs == pytest.approx(before, abs=1e-4)


def test_more_samplers_than_fit_in_memory_all_sample_from_their_own_weights(new_client):
    client, samplers, expected = new_client(), [], []
    for _ in range(20):
        learn(client, TOKENS, 0.002)
        samplers.append(client.save_weights_and_get_sampling_client().result())
        expected.append(sample(samplers[-1], max_tokens=30)[0].logprobs)
    params = tinker.SamplingParams(max_tokens=30, seed=0)
    futures = [sampler.sample(PROMPT, 2, params) for sampler in samplers]
    assert [each.result().sequences[0].logprobs for each in futures] == [
        pytest.approx(each, abs=1e-3) for each in expected
    ]


@pytest.mark.parametrize(
    ("count", "params", "message"),
    [
        (1, {"max_tokens": 1020}, "exceed the context of 1024"),
        (1, {"max_tokens": 0}, "max_tokens must be"),
        (1, {"temperature": -1}, "temperature must be"),
        (1, {"top_p": 0}, "top_p must be"),
        (1, {"top_k": -2}, "top_k must be"),
        (1, {"stop": [9999]}, "outside the vocabulary"),
        (1, {"stop": ["x"] * 300}, "at most 256 stops"),
        (0, {}, "num_samples must be"),
        (2000, {}, "at most 1024 samples"),
    ],
)
def test_a_bad_sample_is_named(base, count, params, message):
    with pytest.raises(tinker.TinkerError, match=message):
        sample(base, count, **params)


def test_openais_client_samples_from_a_checkpoint(new_client, service, server):
    client = new_client()
    learn(client, TOKENS)
    path = client.save_weights_for_sampler("chat").result().path
    sampler, tokenizer = service.create_sampling_client(path).result(), client.get_tokenizer()
    oai = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key=KEY, max_retries=0)
    assert {path, server.model} <= {model.id for model in oai.models.list()}

    completion = oai.completions.create(model=path, prompt=TOKENS, max_tokens=8, seed=0, n=2)
    assert [each.text for each in completion.choices] == [
        tokenizer.decode(each.tokens) for each in sample(sampler, 2)
    ]
    assert (completion.usage.total_tokens, completion.choices[0].finish_reason) == (12 + 16, "length")

    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    greedy = tinker.SamplingParams(max_tokens=9, temperature=0)
    text = tokenizer.decode(
        sampler.sample(tinker.ModelInput.from_ints(prompt), 1, greedy).result().sequences[0].tokens
    )
    how = {"model": path, "max_completion_tokens": 9, "max_tokens": None, "temperature": 0}
    assert oai.chat.completions.create(messages=messages, **how).choices[0].message.content == text
    assert (
        oai.responses.create(model=path, input="Hi", max_output_tokens=9, temperature=0).output_text == text
    )
    other, asked = (
        anthropic.Anthropic(base_url=f"{server.url}/oai/api", api_key=KEY),
        {"model": path, "messages": messages},
    )
    assert other.messages.create(**asked, max_tokens=9, extra_body={"temperature": 0}).content[0].text == text
    assert other.messages.count_tokens(**asked).input_tokens == len(prompt)
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
        oai.responses.create(model=path, input="x" * 2000)
    assert refusal.value.code == "context_length_exceeded"
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    chunks = oai.chat.completions.create(messages=parts, stream=True, **how)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text

    for wrong, message in [
        ({"model": "gpt"}, "this server has the model"),
        ({"frequency_penalty": 1}, "frequency_penalty"),
        ({"messages": [{"role": "user"}]}, "known role and content"),
        ({"tools": [{"type": "function"}]}, "must have a function"),
    ]:
        with pytest.raises(openai.APIStatusError, match=message):
            oai.chat.completions.create(**{"messages": messages, **how, **wrong})


def test_a_tool_call_comes_back_in_openais_shape(new_client, server):
    client = new_client(rank=32)
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    ]
    messages = [{"role": "user", "content": "Go"}]
    renderer = inspect_model(server.model).renderer()
    prompt = renderer.prompt(messages, tools)
    reply = renderer.reply([*messages, {"role": "assistant", "content": call("f")}], tools)
    weights = np.r_[np.zeros(len(prompt) - 1), np.ones(len(reply))]
    for _ in range(80):
        client.forward_backward([shifted(prompt + reply, weights=weights)], "cross_entropy")
        client.optim_step(tinker.AdamParams(learning_rate=0.01))
    oai = openai.OpenAI(base_url=f"{server.url}/oai/api/v1", api_key=KEY, max_retries=0)
    path = client.save_weights_for_sampler("calls").result().path
    (choice,) = oai.chat.completions.create(model=path, messages=messages, tools=tools, temperature=0).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "f")
