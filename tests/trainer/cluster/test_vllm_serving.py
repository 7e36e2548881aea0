"""The Tinker server on two FSDP2 ranks and a real vLLM."""

import json
import os

import psutil
import pytest
import tinker

from serving import learn, logprobs_of, serve
from support import VLLM_ARGS

TOKENS = [*range(60, 72)]


def test_clients_of_different_ranks_sample_what_they_trained(tiny_model, tmp_path):
    sampler = {
        "name": "vllm",
        "command": os.environ["TOOLGYM_TEST_VLLM"],
        "args": VLLM_ARGS,
        "tolerance": 1e-3,
    }
    hardware = "backend=fsdp", "backend.kwargs.device=cpu", f"sampler={json.dumps(sampler)}", "--max-rank=8"

    def check(clients, samplers):
        params = tinker.SamplingParams(max_tokens=10, stop=[])
        futures = [
            each.sample(tinker.ModelInput.from_ints(TOKENS), 2, params, topk_sample_logprobs=2)
            for each in samplers
        ]
        for client, future in zip(clients, futures, strict=True):
            for found in future.result().sequences:
                assert found.logprobs == pytest.approx(
                    logprobs_of(client, TOKENS + found.tokens)[-10:], abs=1e-3
                )

    with (
        serve(model := tiny_model("qwen3_for_vllm"), tmp_path, *hardware) as server,
        server.connect() as service,
    ):
        kinds = [{"rank": 2}, {"rank": 8, "train_unembed": False}, {"rank": 3, "train_attn": False}]
        clients = [service.create_lora_training_client(model, **kind).result() for kind in kinds]
        following = clients[0].save_weights_and_get_sampling_client(kind="inflight").result()
        base = service.create_sampling_client(base_model=model).result()
        check(clients[:2], [following, base])
        for _ in range(2):
            for client in clients:
                learn(client, TOKENS)
            clients[0].save_weights_and_get_sampling_client(kind="inflight").result()
            frozen = [client.save_weights_and_get_sampling_client().result() for client in clients]
            check([clients[0], *clients], [following, *frozen])

        (vllm,) = (
            each
            for each in psutil.Process(server.process.pid).children()
            if "--enable-lora" in each.cmdline()
        )
        vllm.kill()
        check(clients, frozen)
