"""What this installation and this process can do, known without importing torch."""

import importlib.util
import os
from collections.abc import Iterable

from toolgym.errors import InputError


def require_extra(extra: str, purpose: str, packages: Iterable[str]) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise InputError(f"{purpose} needs {package}: install toolgym with its [{extra}] extra")


def require_train_extra() -> None:
    require_extra("train", "running a model here", ["torch", "transformers", "peft"])


def torchrun_rank() -> int | None:
    return int(os.environ["RANK"]) if "TORCHELASTIC_RUN_ID" in os.environ else None
