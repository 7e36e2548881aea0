"""What `toolgym doctor` tries. Run as a module, it tries one part or check. None contacts another machine."""

import asyncio
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from toolgym.errors import InfrastructureError, InputError, describe, install_command

REPORT = "finding.json"
MACHINE = "machine"
CHECKS = (
    *("sampling", "gradients", "kernels", "graphs", "flex-attention", "bfloat16", "lora", "fsdp"),
    *("vllm-files", "vllm-lora", "vllm-ipc", "vllm-nccl", "learning"),
)
_PACKAGES = ("toolgym", "torch", "transformers", "peft", "triton", "vllm")


@dataclass(frozen=True)
class Finding:
    state: str
    detail: str
    fix: str = ""


class _MissingError(Exception):
    """Its arguments are what is missing and, where the part's usual fix would not do, another."""


@dataclass(frozen=True)
class Part:
    trial: Callable[[Path], str]
    to_install: str
    to_mend: str


def _versions(*packages: str) -> str:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise _MissingError(f"{package} is not installed")
    return ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)


def _torch(scratch: Path) -> str:
    versions = _versions("torch", "transformers", "peft")
    import torch

    from toolgym_trainer.diagnostics.reference import save_model
    from toolgym_trainer.modeling.load import load_module

    importlib.import_module("peft")
    devices = {"cpu": f"cpu with {torch.get_num_threads()} threads"}
    for number in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(number)
        devices[f"cuda:{number}"] = f"cuda:{number} ({card.name}, {card.total_memory / 2**30:.0f} GiB)"
    if len(devices) == 1 and Path("/dev/nvidia0").exists() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise InfrastructureError(f"there is an NVIDIA GPU, and torch {torch.__version__} cannot use it")
    for device in devices:
        model = load_module(save_model(scratch)).to(device)
        tokens = torch.tensor([[3, 4, 5]], device=device)
        model(tokens, labels=tokens).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=True).step()
        if not model(tokens).logits.isfinite().all():
            raise InfrastructureError(f"a training step on {device} gave numbers that are not finite")
    return f"{versions}: trained on {', '.join(devices.values())}"


def _run_in(backend: str) -> None:
    from toolgym_sandboxes import SandboxPool

    with SandboxPool(backend) as pool, pool.open() as sandbox:
        if (result := sandbox.run_python("print(6 * 7)")).stdout.strip() != "42":
            raise InfrastructureError(f"a script failed in it: {result.stderr}")


def _local_sandbox(scratch: Path) -> str:
    if not shutil.which("bwrap"):
        raise _MissingError("bubblewrap is not installed")
    _run_in("local")
    return "ran a script under bubblewrap"


def _docker(scratch: Path) -> str:
    from toolgym_sandboxes.backends.docker import engine
    from toolgym_sandboxes.interface import default_image

    if not os.environ.get("DOCKER_HOST") and not Path("/var/run/docker.sock").exists():
        raise _MissingError("no engine is running")
    version, image = engine().version()["Version"], default_image()
    if not engine().images(image):
        raise _MissingError(f"Docker {version} answers, and lacks the image {image}", f"docker pull {image}")
    _run_in("docker")
    return f"Docker {version}: ran a script in {image}"


def _vllm(scratch: Path) -> str:
    """It serves a tiny model of random weights, which needs no download."""
    _versions("torch", "transformers")
    from toolgym_agent import SamplingParams
    from toolgym_trainer.config.sections import SamplerSettings
    from toolgym_trainer.diagnostics.reference import save_model
    from toolgym_trainer.samplers.vllm.replica import TESTED_SERIES, Replica
    from toolgym_trainer.samplers.vllm.server import Server, find_command

    try:
        find_command("vllm")
    except InputError:
        raise _MissingError("there is no command vllm") from None
    options = {"max_model_len": 128, "enforce_eager": True, "dtype": "float32"}
    options |= {"distributed_executor_backend": "uni", "max_num_seqs": 1, "gpu_memory_utilization": 0.1}
    settings = SamplerSettings.model_validate({"name": "vllm", "args": options})
    replica = Replica(settings, server=Server(settings, 0, save_model(scratch), None, scratch / "vllm.log"))

    async def sample() -> str:
        try:
            release = await replica.start()
            await replica.resume(0, full_weights=False)
            await replica.generate([3, 4, 5], SamplingParams(max_tokens=2))
            return release
        finally:
            await replica.close()

    if not (release := asyncio.run(sample())).startswith(TESTED_SERIES):
        raise InfrastructureError(f"it is vLLM {release}, and toolgym is tested with {TESTED_SERIES}x")
    return f"vLLM {release}: served a tiny model, and sampled from it"


def _ray(scratch: Path) -> str:
    versions = _versions("ray")
    # With this file at home, Ray does not ask which cloud it is on.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(scratch),
        RAY_TMPDIR=str(scratch) if len(str(scratch)) < 30 else "/tmp",  # a socket's path must be short
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    import ray

    with ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20):
        if ray.get(ray.remote(lambda: 6 * 7).remote()) != 42:
            raise InfrastructureError("a task gave a wrong result")
    return f"{versions}: ran a task on a cluster of its own"


def _tinker(scratch: Path) -> str:
    versions = _versions("tinker", "fastapi", "uvicorn", "pyrage", "torch").partition(",")[0]
    if not versions.startswith("tinker 0.43."):
        raise InfrastructureError(f"it is {versions}, and toolgym serves 0.43")
    importlib.import_module("toolgym_tinker.server.serving")
    return f"{versions}: the server's routes load with its types"


def _extra(name: str) -> str:
    return f"To add it: {install_command(name)}"


PARTS = {
    "torch": Part(
        _torch, _extra("train"), "Install a build that suits this machine: pytorch.org/get-started"
    ),
    "sandbox": Part(
        _local_sandbox,
        "apt install bubblewrap, or use Docker",
        "Allow unprivileged user namespaces (docs/troubleshooting.md), or use Docker",
    ),
    "docker": Part(
        _docker,
        "Install Docker and start it, or set DOCKER_HOST",
        "Check that `docker ps` works for this user, and that DOCKER_HOST names its engine",
    ),
    "vllm": Part(_vllm, _extra("vllm"), f"To get the tested release: {install_command('vllm')}"),
    "ray": Part(_ray, _extra("ray"), f"To get the tested release: {install_command('ray')}"),
    "tinker": Part(_tinker, _extra("tinker"), f"To get the tested release: {install_command('tinker')}"),
}


def _find(part: Part, scratch: Path) -> Finding:
    try:
        return Finding("works", part.trial(scratch))
    except _MissingError as error:
        return Finding("missing", *(*error.args, part.to_install)[:2])
    except Exception as error:  # noqa: BLE001  whatever it is, it is the finding
        return Finding("broken", describe(error))


def machine_versions() -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    system = {"system": platform.platform(), "python": platform.python_version()}
    return system | {name: installed[name] for name in _PACKAGES if name in installed}


def _devices() -> Finding:
    import torch

    cards = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    names = [
        f"{card.name} ({card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})" for card in cards
    ]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    cpu = f"{psutil.cpu_count()} CPU cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    if cards:
        return Finding("gpu", f"{cpu}; {gpus}; CUDA {torch.version.cuda}")
    return Finding("cpu", f"{cpu}; no GPU that torch can use")


def _run_check(name: str, scratch: Path) -> Finding:
    try:
        if name == MACHINE:
            return _devices()
        from toolgym_trainer.diagnostics.checks import run_check

        state, detail = run_check(name, scratch)
    except Exception as error:  # noqa: BLE001  whatever it is, it is the finding
        traceback.print_exc()
        for log in sorted(scratch.glob("run/logs/vllm-*.log")):
            sys.stderr.write(log.read_text(errors="replace"))
        return Finding("broken", describe(error, 500))
    return Finding(state, detail, f"To add it: {install_command('vllm')}" * (state == "missing"))


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    found = _find(PARTS[name], folder) if name in PARTS else _run_check(name, folder)
    (folder / REPORT).write_text(json.dumps(asdict(found)))
