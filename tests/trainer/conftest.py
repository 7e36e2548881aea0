import pytest
import torch

from toolgym_trainer import make_backend


@pytest.fixture(params=["cpu", *["cuda"] * torch.cuda.is_available()])
async def open_backend(tiny_model, request):
    """A function that makes backends on tiny models, on each kind of device, and closes them afterwards."""
    backends = []

    def make(architecture="llama", **kwargs):
        kwargs = {"device": request.param, "bfloat16": False, **kwargs}
        backends.append(make_backend("local", tiny_model(architecture), kwargs))
        return backends[-1]

    yield make
    for backend in backends:
        await backend.close()
