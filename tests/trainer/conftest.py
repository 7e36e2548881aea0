import pytest

from toolgym_trainer import make_backend


@pytest.fixture
async def open_backend(tiny_model):
    """A function that makes backends on tiny models, and closes them after the test."""
    backends = []

    def make(architecture="llama", **kwargs):
        kwargs = {"device": "cpu", **kwargs}
        backends.append(make_backend("local", tiny_model(architecture), kwargs))
        return backends[-1]

    yield make
    for backend in backends:
        await backend.close()
