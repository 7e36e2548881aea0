"""The base install has no torch."""

import importlib.util

from toolgym.errors import InputError


def require_train_extra() -> None:
    for package in ("torch", "transformers", "peft"):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"running a model here needs {package}: install toolgym with its [train] extra")
