"""Libraries that users install themselves."""

import importlib
from typing import Any

from toolgym import InputError
from toolgym.errors import describe


def import_library(module: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this task needs a library: pip install '{requirement}' ({describe(error)})"
        ) from error
