"""Sampled tokens a second of the built-in engine and of a peer, on the same threads and precision.

No two prompts share a token, and each round has new ones, so neither is helped by its cache. The peer is a
vLLM server, or llama.cpp's own benchmark, which only computes logits and is spared the drawing of tokens.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import llama_cpp_peer
import torch
from workload import SMOL

from toolgym_agent import SamplingParams
from toolgym_trainer import make_backend
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.samplers.vllm.sampler import make_replicas
from toolgym_trainer.system.process import keep_freed_memory


async def speed(sample, arguments: argparse.Namespace) -> float:
    rng, seconds = random.Random(0), []
    for _ in range(arguments.rounds + 1):
        prompts = [rng.sample(range(100, 40_000), arguments.prompt_len) for _ in range(arguments.requests)]
        started = time.perf_counter()
        await asyncio.gather(
            *(sample(each, SamplingParams(max_tokens=arguments.new_tokens)) for each in prompts)
        )
        seconds.append(time.perf_counter() - started)
    return round(arguments.requests * arguments.new_tokens / median(seconds[1:]), 1)


async def compare(arguments: argparse.Namespace, logs: Path) -> dict:
    backend = make_backend("local", arguments.model, {"bfloat16": arguments.precision == "bfloat16"})
    own = await speed((await backend.open()).sample, arguments)
    await backend.close()
    peer = llama_cpp_peer.speed(arguments, logs) if arguments.llama_cpp else await vllm_speed(arguments, logs)
    return {"toolgym": own, "peer": peer, "ratio": round(own / peer, 2)}


async def vllm_speed(arguments: argparse.Namespace, logs: Path) -> float:
    options = {"dtype": arguments.precision, "max_model_len": 512, "max_num_seqs": arguments.requests}
    options |= {"enforce_eager": not arguments.compile, "distributed_executor_backend": "uni"}
    settings = SamplerSettings(name="vllm", command=arguments.vllm, args=options)
    (replica,) = make_replicas(settings, arguments.model, None, logs)
    try:
        await replica.start()
        await replica.resume(0, full_weights=False)
        return await speed(replica.generate, arguments)
    finally:
        await replica.close()


def main() -> None:
    keep_freed_memory()  # as the toolgym command does
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--vllm", default="vllm", help="its command")
    parser.add_argument("--llama-cpp", help="the command llama-batched-bench, to take vLLM's place")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--compile", action="store_true", help="let vLLM compile the model")
    for name, default in {
        "threads": 2,
        "requests": 32,
        "prompt-len": 32,
        "new-tokens": 32,
        "rounds": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as logs:
        print(json.dumps(vars(arguments) | asyncio.run(compare(arguments, Path(logs)))))


if __name__ == "__main__":
    main()
