"""Loaded into a real vLLM worker, and into the trainer, to try the weight transfer with no GPU.

Importing it puts a TCP store in the place of NCCL's communicator. All around that is vLLM's own.
"""

import contextlib
import functools
import traceback
from pathlib import Path

import torch
import vllm
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common, nccl_engine
from vllm_on_cpu import do_without_torchvision


class StoreCommunicator:
    def __init__(self, host, port, rank, world_size, device=None):
        self.rank, self._group = rank, StatelessProcessGroup.create(host, port, rank, world_size)

    def broadcast(self, tensor, src, stream=None):
        tensor.copy_(self._group.broadcast_obj(tensor.clone() if self.rank == src else None, src))

    def destroy(self):
        pass


nccl_common.stateless_init_process_group = StoreCommunicator
nccl_engine.NCCLTrainerInitInfo = functools.partial(
    nccl_engine.NCCLTrainerInitInfo, packed=False
)  # no streams
for name in ("current_device_index", "synchronize", "empty_cache"):
    setattr(torch.accelerator, name, lambda: None)
torch.cuda.current_stream = lambda: None


@functools.cache
def allow_every_family():
    """The server was started for a dense text model, in an environment with no image libraries."""
    from vllm.distributed import parallel_state
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.models import registry

    parallel_state._EP = parallel_state.get_tp_group()
    registry._run_in_subprocess = lambda inspect: (
        inspect()
    )  # seconds less for each, and it sees the next lines
    # The CPU's kernels for experts repack weights at the first load alone, and refuse Nemotron-H's.
    CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    CPUUnquantizedExperts.supports_lora = staticmethod(lambda: True)  # to load one, and not to run it
    FusedMoEWithLoRA.set_mapping = lambda *_: None
    CPUUnquantizedExperts.is_supported_config = staticmethod(lambda *_: (True, None))
    check = FusedMoEConfig.__post_init__

    def lenient(config):
        with contextlib.suppress(NotImplementedError):
            check(config)
        config.is_lora_enabled = False  # or it would ask for Triton's kernels

    FusedMoEConfig.__post_init__ = lenient
    do_without_torchvision()


def load(folder, dtype, **settings):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    settings = {"language_model_only": True, **settings}
    arguments = EngineArgs(folder, dtype=dtype, enforce_eager=True, max_model_len=256, **settings)
    with set_current_vllm_config(config := arguments.create_engine_config()):
        return config, get_model(vllm_config=config)


def reported(method):
    @functools.wraps(method)
    def run(*arguments, **keywords):
        allow_every_family()
        try:
            return method(*arguments, **keywords)
        except Exception as error:  # noqa: BLE001  raising would end the server, and the other families' tests
            traceback.print_exc()
            return {"error": repr(error)}

    return run


class Extension:
    def site_packages(self):
        return str(Path(vllm.__file__).parents[1])

    @reported
    def update_and_compare(self, old, new, sent, dtype, tower=""):
        """Update the checkpoint `old` with the tensors in `sent`, and compare it with `new`, loaded cold."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        def differing():
            theirs = expected.state_dict()
            return [name for name, tensor in model.state_dict().items() if not tensor.equal(theirs[name])]

        transfer = {"weight_transfer_config": {"backend": "nccl"}}
        if tower:
            transfer |= {"language_model_only": False, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
        (config, model), (_, expected) = load(old, dtype, **transfer), load(new, dtype, **transfer)
        before = differing()
        with set_current_vllm_config(config):
            start_reload(model)
            for pair in torch.load(sent):  # one at a time, since a chunk may end anywhere
                model.load_weights([pair])
            finish_reload(model, config.model_config, torch.device("cpu"))
        return {"before": before, "after": differing()}

    @reported
    def adapt_and_compare(self, base, adapter, merged, is_fused):
        """Return the layers that took the adapter, and how far each expert is from its `merged` twin."""
        from vllm.config import set_current_vllm_config
        from vllm.lora.layers import FusedMoEWithLoRA
        from vllm.lora.request import LoRARequest
        from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

        twins = dict(load(merged, "float32")[1].named_modules())
        config, model = load(base, "float32", enable_lora=True, enable_mixed_moe_lora_format=True)
        manager = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
        with set_current_vllm_config(config):
            manager.create_lora_manager(model, config)
            manager.add_adapter(LoRARequest("own", 1, adapter, is_3d_lora_weight=is_fused == "True"))
        layers, gaps = manager._adapter_manager.modules, []
        for name, layer in layers.items():
            for matrix in ("w13", "w2") if isinstance(layer, FusedMoEWithLoRA) else ():
                pairs = zip(*(getattr(layer, f"{matrix}_lora_{side}_stacked") for side in "ab"), strict=True)
                parts = [up[0] @ down[0] for down, up in pairs]
                alternate = config.model_config.hf_config.model_type == "gpt_oss"
                found = torch.stack(parts, 2 if alternate else 1).flatten(1, 2)
                old, new = (
                    getattr(each.routed_experts, f"{matrix}_weight")
                    for each in (layer.base_layer, twins[name])
                )
                gaps.append(float((old + found - new).norm() / (new - old).norm()))
        loaded = manager._adapter_manager.get_adapter(1).loras
        return {"unused": sorted(loaded.keys() - layers.keys()), "used": len(loaded), "gaps": gaps}
