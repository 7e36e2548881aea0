"""The engine on CUDA: capturing graphs, compiling the sampling step, and the trial of both."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor

import torch
from torch import Tensor

from toolgym_agent import SamplingParams
from toolgym_trainer.modeling.fallback import FastPath, require_alike
from toolgym_trainer.modeling.fast_paths import flex
from toolgym_trainer.modeling.network import Network, tempered_logprobs
from toolgym_trainer.modeling.weights import FullWeights
from toolgym_trainer.samplers.engine.graph_engine import GraphEngine, HybridGraphEngine
from toolgym_trainer.samplers.engine.graph_runner import GraphRunner, Prepare, Step
from toolgym_trainer.samplers.engine.request import Request, Source, choose
from toolgym_trainer.samplers.engine.scheduler import TreeEngine, without_graphs


def make_engine(network: Network, thread: Executor, cache_tokens: int, states: int = 0) -> TreeEngine:
    """`states` are for a model with recurrent layers."""
    path = FastPath("CUDA graphs")

    def with_graphs(capacity: int) -> TreeEngine:
        chooser = FastPath("compiled sampling").or_else(compiled_choice(), choose)
        runner = GraphRunner(network, graphs, paged_attention(), chooser)
        if states:
            return HybridGraphEngine(network, thread, capacity, runner, path, states=states)
        return GraphEngine(network, thread, capacity, runner, path)

    if path.passes(lambda: try_engine(network, with_graphs(4096))) and not path.failed:
        return with_graphs(cache_tokens)
    return without_graphs(network, thread, cache_tokens, states)


def paged_attention() -> flex.Attention:
    """FlexAttention has its kernel for decoding only for a batch size that is fixed when it compiles."""
    return flex.compiled_attention(dynamic=False)


def graphs() -> Prepare:
    """They share their memory, since one runs at a time and none keeps a result there."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(step: Step, graph: torch.cuda.CUDAGraph) -> None:
        stream.wait_stream(main := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):  # it restores the stream, which a failed capture does not
                step()  # libraries set themselves up at their first call, which cannot be captured
                with torch.cuda.graph(graph, pool, stream, "thread_local"):
                    step()
        finally:
            main.wait_stream(stream)

    def prepare(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        captured = FastPath("one of the CUDA graphs").passes(lambda: capture(step, graph))
        return graph.replay if captured else step

    return prepare


@functools.cache
def compiled_choice() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(choose, dynamic=True)


@torch.no_grad()
def try_engine(network: Network, engine: TreeEngine) -> None:
    """Each sampled token's logprob, against the model's own attention."""
    source, prompts = Source(FullWeights(network.module)), [[11, 5, 29, 17], [11, 5, 23]]
    requests = [
        Request(source, prompt, SamplingParams(max_tokens=6, seed=len(prompt)), str) for prompt in prompts
    ]
    engine.waiting.extend(requests)
    while engine.busy:
        engine.step()
    for prompt, request in zip(prompts, requests, strict=True):
        sample = request.future.result()
        plain = tempered_logprobs(network.reference_logits(request.tokens[:-1])[len(prompt) - 1 :], 1)
        expected = plain[range(len(sample.tokens)), sample.tokens]
        require_alike(expected.new_tensor(sample.logprobs), expected, network.bfloat16)
