"""A vLLM server that this process launches and owns."""

import json
import os
import re
import shutil
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from toolgym.errors import InputError, install_command
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.hardware.placement import server_gpus
from toolgym_trainer.interface import LoraParams
from toolgym_trainer.system.process import Child

ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that vLLM takes
_ERROR_LINE = re.compile(r"\w*(?:Error|error|Exception): .*|Value error, .*?(?= \[type=)")
_LOG_TAIL_BYTES = 50_000
# Unless told otherwise, vLLM reports usage, and its workers listen on the machine's outward address.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# With these, vLLM's workers would take themselves for torchrun's, and wait for its store.
_TORCHRUN_VARIABLE = re.compile(
    r"TORCHELASTIC_\w+|MASTER_(ADDR|PORT)|((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)"
)


@dataclass(frozen=True)
class GpuShare:
    """A server's `gpu_memory_utilization`, and whether it sleeps while the learner updates."""

    utilization: float
    sleeps: bool


@dataclass(eq=False)
class Server:
    settings: SamplerSettings
    number: int
    model: str
    lora: LoraParams | None
    log: Path
    share: GpuShare | None = None
    model_flags: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sleeps = bool(self.share and self.share.sleeps)
        self._child: Child | None = None

    def launch(self) -> str:
        """End any earlier process, start a new one, and return its address."""
        self.end()
        options = self.options()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            options["port"] = probe.getsockname()[1]
        command = [find_command(self.settings.command), "serve", self.model, *flags(options)]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._child = Child(command, self._environment(), log)
        return f"http://{'127.0.0.1' if options['host'] == '0.0.0.0' else options['host']}:{options['port']}"

    def end(self) -> None:
        if self._child:
            self._child.end()
        self._child = None

    def how_it_ended(self, wait: float = 0) -> str | None:
        if not self._child or not (ending := self._child.how_it_ended(wait)):
            return None
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - _LOG_TAIL_BYTES, 0))
            errors = _ERROR_LINE.findall(log.read().decode(errors="replace"))
        # The engine's own error comes before the server's report that the engine failed.
        causes = [line for line in errors if "See root cause above" not in line] if "status" in ending else []
        return f"it {ending}{f': {causes[-1][:400]}' if causes else ''} (see {self.log})"

    def options(self) -> dict[str, Any]:
        settings = self.settings
        options: dict[str, Any] = {
            "host": "127.0.0.1",
            "generation-config": "vllm",
            "logprobs-mode": "processed_logprobs",
            "disable-uvicorn-access-log": True,
            "language-model-only": True,  # a vision tower takes memory, and an update would have to resend it
            "allowed-media-domains": ["none.invalid"],  # with an empty list, it would fetch from any host
        }
        if self.share:
            options["gpu-memory-utilization"] = round(self.share.utilization, 4)
            options["max-model-len"] = "auto"  # it would not start if the model's whole context did not fit
        if self.sleeps:
            options["enable-sleep-mode"] = True
        if settings.gpus:
            options["tensor-parallel-size"] = len(self._gpus())
        if self.lora:
            rank = min((each for each in ADAPTER_RANKS if each >= self.lora.rank), default=self.lora.rank)
            options |= {"enable-lora": True, "max-lora-rank": rank}
            if reaches_output(self.lora):  # or vLLM ignores that part, with no more than a line in its log
                options["enable-lora-embedding-modules"] = True
        if settings.sync != "files":
            options["weight-transfer-config"] = {"backend": settings.sync}
        return {**options, **self.model_flags, **settings.flags}

    def _environment(self) -> dict[str, str | None]:
        environment: dict[str, str | None] = dict.fromkeys(filter(_TORCHRUN_VARIABLE.fullmatch, os.environ))
        environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        environment |= {name: os.environ.get(name, value) for name, value in QUIET.items()}
        if self.settings.sync == "ipc":
            environment["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        if self.settings.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus())
        return environment

    def _gpus(self) -> list[str]:
        """The recipe counts GPUs as this process sees them."""
        gpus, own = self.settings.gpus, server_gpus(self.settings, self.number)
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return [str(gpu) for gpu in own]
        names = [name for name in visible.split(",") if name]
        if max(gpus) >= len(names):
            raise InputError(f"sampler.gpus has GPU {max(gpus)}, and CUDA_VISIBLE_DEVICES shows {len(names)}")
        return [names[gpu] for gpu in own]


def reaches_output(lora: LoraParams) -> bool:
    return not {"output", "lm_head"}.isdisjoint(lora.asked_for)


def mixture_flags(settings: SamplerSettings, lora: LoraParams | None, replays: bool) -> dict[str, Any]:
    """vLLM returns a routing only on a GPU, with its prefix cache on, and with no pipeline."""
    own = settings.flags
    caches = own.get("enable-prefix-caching") is not False and not own.get("no-enable-prefix-caching")
    can_record = torch.cuda.device_count() and caches and str(own.get("pipeline-parallel-size") or 1) == "1"
    wanted = {
        "enable-mixed-moe-lora-format": bool(lora),  # for peft's fused experts
        "enable-return-routed-experts": replays and can_record,
    }
    return {name: True for name, is_wanted in wanted.items() if is_wanted}


def find_command(command: str) -> str:
    """Beside this Python first, since its environment need not be activated."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if found := shutil.which(Path(command).expanduser() if "~" in command else command, path=search):
        return str(found)
    raise InputError(f"there is no command {command}: {install_command('vllm')}, or set sampler.command")


def flags(options: Mapping[str, Any]) -> list[str]:
    spelled = []
    for name, value in options.items():
        if isinstance(value, bool):
            spelled.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            spelled += [f"--{name}", *map(str, value)]
        elif value is not None:
            spelled.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return spelled
