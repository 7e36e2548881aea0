"""The part of a network that one model trains: all of it, or one adapter."""

from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Parameter
from transformers import AutoModelForCausalLM

from toolgym.errors import InputError
from toolgym_trainer.backend import LoraParams
from toolgym_trainer.pretrained import adapter_base, loading

ADAPTER_FILE = "adapter_model.safetensors"


class Weights(Protocol):
    parameters: dict[str, Parameter]

    def activate(self) -> None:
        """Make the network compute with these weights."""

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by the names that `write` takes and `read` gives."""

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None: ...

    def read(self, folder: Path) -> dict[str, Tensor]: ...


def load_module(name: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """An adapter's folder gives its base with the adapter merged in, in float32."""
    base = adapter_base(name)
    with loading(name):
        if base is None:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            module, report = loaded
            if missing := report["missing_keys"]:
                raise InputError(f"the model {name} lacks {len(missing)} weights, such as {min(missing)}")
            return module
        from peft import PeftModel

        return PeftModel.from_pretrained(load_module(base), name).merge_and_unload().requires_grad_()


class FullWeights:
    def __init__(self, module: Any) -> None:
        self._module = module
        self.parameters = dict(module.named_parameters())

    def activate(self) -> None:
        pass

    def state(self) -> dict[str, Tensor]:
        return dict(self._module.state_dict(keep_vars=True))

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self._module.save_pretrained(folder, state_dict=tensors)

    def read(self, folder: Path) -> dict[str, Tensor]:
        return dict(load_module(str(folder)).state_dict())


class Adapters:
    """The adapters on one base, of which one is active at a time."""

    def __init__(self, module: Any, base_name: str, device: torch.device) -> None:
        self.module = module
        self._device = device
        self.active: str | None = None
        self._base_name = str(Path(base_name).resolve()) if Path(base_name).is_dir() else base_name
        self.peft_model: Any = None

    def add(self, lora: LoraParams) -> "Adapter":
        import peft
        from transformers.pytorch_utils import Conv1D

        name = f"adapter{len(self.peft_model.peft_config) if self.peft_model else 0}"
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in self.module.modules()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(lora.seed)
            if self.peft_model is None:
                self.peft_model = peft.get_peft_model(self.module, config, adapter_name=name)
            else:
                self.peft_model.add_adapter(name, config)
        self.peft_model.peft_config[name].base_model_name_or_path = self._base_name
        for key, layer in self.module.named_modules():
            if key.endswith(f".{name}"):
                layer.to(self._device)  # peft puts it beside the base's weight, which may be offloaded
        self.module.eval()
        self.active = None
        return Adapter(self, name)


class Adapter:
    def __init__(self, adapters: Adapters, name: str) -> None:
        self._adapters = adapters
        self._name = name
        self.parameters = {
            key.replace(f".{name}.", "."): parameter
            for key, parameter in adapters.peft_model.named_parameters()
            if f".{name}." in key
        }

    def activate(self) -> None:
        if self._adapters.active != self._name:
            self._adapters.peft_model.set_adapter(self._name)
            self._adapters.active = self._name

    def state(self) -> dict[str, Tensor]:
        return dict(self.parameters)

    def write(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        self._adapters.peft_model.peft_config[self._name].save_pretrained(folder)
        save_file(tensors, folder / ADAPTER_FILE)

    def read(self, folder: Path) -> dict[str, Tensor]:
        return load_file(folder / ADAPTER_FILE)
