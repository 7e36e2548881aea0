import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import save_tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("TOOLGYM_TEST_DATA")
    if not folder:
        pytest.skip("TOOLGYM_TEST_DATA does not name the folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function from an architecture's name to the folder of a tiny random model."""
    return functools.partial(save_tiny_model, tmp_path_factory.mktemp("models"))
