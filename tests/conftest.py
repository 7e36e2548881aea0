import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("TOOLGYM_TEST_DATA")
    if not folder:
        pytest.skip("TOOLGYM_TEST_DATA does not name the folder of public data sets")
    return Path(folder)
