"""Imported as a vLLM server starts, to fill the gaps between its CPU build and its GPU build.

The models, the routing's capture and store, and the server around them are vLLM's own.
"""

import importlib.util
import sys
from unittest.mock import MagicMock

# Only images pass through these, and they import torchvision.
IMAGE_MODULES = (
    "gemma4.image_processing_gemma4",
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
)


def do_without_torchvision():
    if not importlib.util.find_spec("torchvision"):
        for name in IMAGE_MODULES:
            sys.modules.setdefault(f"transformers.models.{name}", MagicMock())


def see_without_torchvision():
    """Pillow's image processors stand in under the names of torchvision's, and nothing reads video."""
    if importlib.util.find_spec("torchvision"):
        return
    do_without_torchvision()
    import transformers

    for family, name in {"qwen2_vl": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4"}.items():
        module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        setattr(module, f"{name}ImageProcessor", getattr(module, f"{name}ImageProcessorPil"))
        sys.modules[f"transformers.models.{family}.image_processing_{family}"] = module

    resolve = transformers.ProcessorMixin._resolve_subprocessors.__func__

    def parts(kind, *arguments, **kwargs):
        unused = {
            part: _Unused() for part in {"video_processor", "feature_extractor"} & {*kind.get_attributes()}
        }
        return resolve(kind, *arguments, **kwargs, **unused)

    transformers.ProcessorMixin._resolve_subprocessors = classmethod(parts)
    transformers.ProcessorMixin.__repr__ = object.__repr__  # it would write each part as JSON
    transformers.ProcessorMixin.check_argument_for_proper_class = lambda *_: None


class _Unused:
    """What vLLM asks of a processor for video or audio, even with their limits at 0."""

    class valid_kwargs:
        size: dict

    size = {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}  # noqa: RUF012
    sampling_rate, num_frames, min_frames, max_frames = 16_000, 2, 2, 2
    patch_size, merge_size, temporal_patch_size, do_resize = 4, 2, 2, True
    model_input_names = ()


def repack_experts_after_each_load():
    """The CPU's kernels do so after the first load alone."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def again(method, **arguments):
        method.moe_kernel = None
        set_up(method, **arguments)

    UnquantizedFusedMoEMethod._setup_kernel = again


def return_routed_experts():
    """Call vLLM's connector where its GPU runner does."""
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.worker import AuxOutputWorkerConnector
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda _: []
    stock = dict(vars(Runner))

    def initialize_kv_cache(runner, config, *arguments, **keywords):
        stock["initialize_kv_cache"](runner, config, *arguments, **keywords)
        runner.routing = AuxOutputWorkerConnector(vllm_config=runner.vllm_config, model=runner.model)
        runner.routing.initialize_output_storage(config)

    def execute_model(runner, scheduled, *arguments, **keywords):
        if hasattr(runner, "routing") and not keywords.get("dummy_run"):
            runner.routing.begin_step(scheduled.aux_output_connector_metadata)
        return stock["execute_model"](runner, scheduled, *arguments, **keywords)

    def sample(runner, states, batch, *arguments):
        output, sampled, rejected = stock["sample"](runner, states, batch, *arguments)
        if pending := hasattr(runner, "routing") and runner.routing.prepare_output(batch):
            pending.enqueue_cpu_copy(sampled.numpy(), rejected.numpy())
        runner.routed = pending.process_output() if pending else None
        return output, sampled, rejected

    def sample_tokens(runner, *arguments):
        if output := stock["sample_tokens"](runner, *arguments):
            output.aux_output_connector_output = runner.routed
        return output

    for method in (initialize_kv_cache, execute_model, sample, sample_tokens):
        setattr(Runner, method.__name__, method)
