"""The checks. Each returns what it found, or raises."""

import asyncio
import importlib.util
import json
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch.nn.attention.flex_attention import flex_attention

import toolgym
from toolgym.errors import InfrastructureError, InputError
from toolgym_agent import SamplingParams
from toolgym_trainer.backends.local import LocalModel
from toolgym_trainer.diagnostics.reference import FAMILIES, TEMPERATURE, Gaps, groups, save_model
from toolgym_trainer.interface import AdamParams, Datum, LoraParams, Model, make_backend
from toolgym_trainer.modeling.fallback import FastPath, require_alike
from toolgym_trainer.modeling.fast_paths import cpu, flex, kernels, onednn
from toolgym_trainer.modeling.fast_paths.native import library, products
from toolgym_trainer.modeling.load import load_module
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.support import check_support
from toolgym_trainer.samplers.engine import cuda
from toolgym_trainer.samplers.engine.graph_engine import GraphEngine
from toolgym_trainer.samplers.engine.graph_runner import GraphRunner
from toolgym_trainer.samplers.vllm.server import find_command
from toolgym_trainer.training import train

_GPUS = torch.cuda.device_count()
_DEVICE = torch.device("cuda" if _GPUS else "cpu")
_CPU_STATE = "works" if _GPUS else "partial"
_TASK = "doctor/Digits-v0"


class Outcome(NamedTuple):
    """`state` is "works", "partial" for as much as a CPU can run, "skipped" or "missing"."""

    state: str
    detail: str


def run_check(name: str, scratch: Path) -> Outcome:
    """A fast path that gave way to its twin would pass every comparison, so its warning is a failure."""
    check: Callable[[Path], Outcome | Coroutine[Any, Any, Outcome]] = CHECKS[name]
    with _warnings_of("toolgym_trainer.modeling") as warnings:
        outcome = check(scratch)
        outcome = outcome if isinstance(outcome, Outcome) else asyncio.run(outcome)
    if warnings:
        raise InfrastructureError(warnings[0].getMessage())
    return outcome


async def _sampling(scratch: Path) -> Outcome:
    gaps = Gaps()
    for family in FAMILIES:
        for plain in (False, True):
            async with _opened(name := save_model(scratch, family), plain=plain) as model:
                await _compare_samples(gaps, model, load_module(name))
    return Outcome("works", f"both engines: {gaps}")


async def _gradients(scratch: Path) -> Outcome:
    gaps = Gaps()
    for family in FAMILIES:
        for plain, checkpointing in ((False, False), (False, True), (True, False)):
            name = save_model(scratch, family)
            async with _opened(name, plain=plain, activation_checkpointing=checkpointing) as model:
                await gaps.compare_update(model, load_module(name), groups(), scratch)
    return Outcome("works", f"prefix trees, activation checkpointing and the reference path: {gaps}")


def _kernels(scratch: Path) -> Outcome:
    fused = 0
    for family in FAMILIES:
        module, stock = (load_module(save_model(scratch, family)).to(_DEVICE) for _ in range(2))
        fused += kernels.fuse_norms(module)
        tokens = torch.tensor([groups()[0].tokens], device=_DEVICE)
        logits = [each(tokens).logits for each in (module, stock)]
        for each in logits:
            each.square().mean().backward()
        require_alike(logits[0].detach(), logits[1].detach(), bfloat16=False)
        require_alike(module.lm_head.weight.grad, stock.lm_head.weight.grad, bfloat16=False)
    if uses_onednn := not _GPUS and onednn.SUPPORTED:
        cpu.try_products()
    found = [f"{fused} fused norms on {_DEVICE}", *["oneDNN's products"] * uses_onednn]
    if not _GPUS and library.can_compile():
        cpu.try_native_attention(((4, 64), (2, 64), (2, 64), None), torch.float32)
        cpu.try_native_update(torch.float32)
        cpu.try_packing(products.NativeProduct, torch.float32)
        found.append("the C kernels")
    elif not _GPUS:
        found.append("no C kernels, which need Linux and gcc")
    return Outcome(_CPU_STATE, ", ".join(found))


async def _graphs(scratch: Path) -> Outcome:
    if not _GPUS:
        for family in FAMILIES:
            network = Network(load_module(save_model(scratch, family)), _DEVICE, bfloat16=False)
            runner = GraphRunner(network, lambda: lambda step: step)
            with ThreadPoolExecutor(1) as thread:
                cuda.try_engine(network, GraphEngine(network, thread, 4096, runner, FastPath("CUDA graphs")))
        return Outcome("partial", "decoding in fixed shapes, with no graph and no compiler")
    gaps = Gaps()
    for family in FAMILIES:
        async with _opened(name := save_model(scratch, family)) as model:
            if not isinstance(model, LocalModel) or not isinstance(model.engine, GraphEngine):
                raise InfrastructureError("the engine does not use CUDA graphs")
            await _compare_samples(gaps, model, load_module(name), requests=40, max_tokens=70)
    return Outcome("works", f"captured and replayed in several shapes: {gaps}")


async def _flex_attention(scratch: Path) -> Outcome:
    if not _GPUS:
        for family in FAMILIES:
            network = Network(load_module(save_model(scratch, family)), _DEVICE, bfloat16=False)
            kernels.try_flex(network, check_support(network, plain=False), _flex_on_a_cpu)
        return Outcome("partial", "forward with no compiler, and backward through its mask alone")
    gaps = Gaps()
    for family in FAMILIES:
        async with _opened(name := save_model(scratch, family)) as model:
            await gaps.compare_update(model, load_module(name), groups(3, 300, 120), scratch)
    return Outcome("works", f"compiled, forward and backward: {gaps}")


def _flex_on_a_cpu(*inputs: Any, **options: Any) -> Any:
    attention: Any = flex.dense_attention if torch.is_grad_enabled() else flex_attention
    return attention(*inputs, **options)


async def _bfloat16(scratch: Path) -> Outcome:
    if _GPUS and not torch.cuda.is_bf16_supported(False):
        return Outcome("skipped", "this GPU has no bfloat16")
    gaps = Gaps(bfloat16=True)
    async with _opened(name := save_model(scratch), bfloat16=True) as model:
        await _compare_samples(gaps, model, stock := load_module(name))
        await gaps.compare_update(model, stock, groups(3, 300, 120), scratch)
    return Outcome("works", f"sampling and learning on {_DEVICE}, against float32: {gaps}")


async def _lora(scratch: Path) -> Outcome:
    gaps = Gaps()
    async with _opened(save_model(scratch), LoraParams(rank=4)) as model:
        stock = await _as_peft_model(model, scratch)
        await _compare_samples(gaps, model, stock)
        await gaps.compare_update(model, stock, groups(), scratch)
    return Outcome("works", f"against peft: {gaps}")


async def _fsdp(scratch: Path) -> Outcome:
    name, ranks = save_model(scratch), _GPUS or 2
    gaps = Gaps(bfloat16=bool(_GPUS) and torch.cuda.is_bf16_supported(False))
    async with _opened(name, backend="fsdp", ranks=ranks, bfloat16=gaps.bfloat16) as model:
        await gaps.compare_update(model, load_module(name), groups(ranks), scratch)
    return Outcome("works", f"{ranks} {_DEVICE} rank{'s' * (ranks > 1)}, stepped and saved: {gaps}")


def _vllm(scratch: Path, sync: str, lora: bool = False) -> Outcome:
    """A real run, so that the server is sized, put to sleep and checked as in any other."""
    try:
        find_command("vllm")
    except InputError:
        return Outcome("missing", "there is no command vllm")
    if (needed := {"files": 0, "ipc": 1, "nccl": 2}[sync]) > _GPUS:
        return Outcome("skipped", f"it needs {'a GPU' if needed == 1 else 'two GPUs'}")
    if needed and importlib.util.find_spec("vllm") is None:
        return Outcome("missing", "vllm is not installed beside toolgym")
    args = {
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_seqs": 32,
        "distributed_executor_backend": "uni",
    }
    sampler = {"name": "vllm", "sync": sync, "args": args | ({} if _GPUS else {"dtype": "float32"})}
    changes = {
        "sampler": sampler | ({"gpus": [1]} if sync == "nccl" else {}),
        "lora": {"rank": 8} if lora else None,
    }
    # The reference path compiles nothing, and the other checks cover the learner's fast paths.
    lines = _train(scratch, steps=3, backend={"kwargs": {"plain": True}}, **changes)
    if not all(line["grad_norm"] for line in lines):
        raise InfrastructureError("a step had no update, so no new weights were sent")
    if not (gap := max(line["logprob_gap"] for line in lines)) <= (0.1 if _GPUS else 1e-3):
        raise InfrastructureError(f"after an update its logprobs are {gap:.2g} from the learner's")
    asleep = ", asleep during each" * (bool(_GPUS) and sync != "nccl")
    return Outcome("works", f"three updates{asleep}: logprobs within {gap:.0e}")


def _learning(scratch: Path) -> Outcome:
    rewards = [line["reward"] for line in _train(scratch, steps=30)]
    before, after = rewards[0], sum(rewards[-3:]) / 3
    if not after > max(before + 0.4, 0.6):
        raise InfrastructureError(f"in 30 steps the reward went from {before:.2f} to only {after:.2f}")
    return Outcome(
        "works", f"in 30 steps of GRPO on {_DEVICE} the reward went from {before:.2f} to {after:.2f}"
    )


CHECKS: dict[str, Callable[[Path], Any]] = {
    "sampling": _sampling,
    "gradients": _gradients,
    "kernels": _kernels,
    "graphs": _graphs,
    "flex-attention": _flex_attention,
    "bfloat16": _bfloat16,
    "lora": _lora,
    "fsdp": _fsdp,
    "vllm-files": lambda scratch: _vllm(scratch, "files"),
    "vllm-lora": lambda scratch: _vllm(scratch, "files", lora=True),
    "vllm-ipc": lambda scratch: _vllm(scratch, "ipc"),
    "vllm-nccl": lambda scratch: _vllm(scratch, "nccl"),
    "learning": _learning,
}


@asynccontextmanager
async def _opened(
    name: str, lora: LoraParams | None = None, backend: str = "local", **kwargs: Any
) -> AsyncIterator[Model]:
    opened = make_backend(backend, name, {"device": _DEVICE.type, "bfloat16": False} | kwargs)
    try:
        yield await opened.open(lora)
    finally:
        await opened.close()


async def _compare_samples(
    gaps: Gaps, model: Model, stock: Any, requests: int = 6, max_tokens: int = 24
) -> None:
    """Requests of several lengths that share prompts, and then a second turn of each."""
    prompts = [list(groups()[number % 8].tokens[: 20 + 10 * (number % 3)]) for number in range(requests)]
    for turn in range(2):
        asked = (
            SamplingParams(
                max_tokens=max_tokens - seed % 7, temperature=TEMPERATURE, seed=seed + turn * requests
            )
            for seed in range(requests)
        )
        samples = await asyncio.gather(*map(model.sample, prompts, asked))
        data = [
            Datum(prompt + sample.tokens, range(len(prompt), len(prompt) + len(sample.tokens)))
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        gaps.compare_logprobs([sample.logprobs for sample in samples], stock, data)
        prompts = [[*datum.tokens, 1, 2, 3] for datum in data]


async def _as_peft_model(model: Model, scratch: Path) -> Any:
    """After a step, since a new adapter changes nothing."""
    await model.forward_backward(groups(), "cross_entropy")
    await model.optim_step(AdamParams(learning_rate=1e-2))
    await model.save(scratch / "adapter")
    return PeftModel.from_pretrained(
        load_module(save_model(scratch)), scratch / "adapter", is_trainable=True, torch_device="cpu"
    ).eval()


def _share_of_digits(response: str, task: toolgym.Task) -> float:
    return sum(map(response.count, "0123456789")) / max(len(response), 1)


def _train(scratch: Path, **changes: Any) -> list[dict[str, Any]]:
    """Any sample has some share of digits, so a random model's groups do not tie. Return the metrics."""
    toolgym.register(_TASK, data=[{"question": f"Q{n}"} for n in range(20)], verifier=_share_of_digits)
    recipe = {
        "model": save_model(scratch),
        "env": {"id": _TASK, "max_reply_tokens": 24},
        "tasks_per_step": 4,
        "optimizer": {"learning_rate": 2e-3},
    }
    train(recipe | changes, scratch / "run")
    return [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_bytes().splitlines()]


@contextmanager
def _warnings_of(name: str) -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(capacity=2**20), logging.getLogger(name)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
