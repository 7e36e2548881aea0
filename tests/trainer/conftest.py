import pytest
import torch

import learning  # noqa: F401  it registers tasks
from toolgym_trainer import load_recipe, make_backend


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


@pytest.fixture
def recipe(tiny_model):
    """A function from overrides to a short run of a tiny model."""

    def make(*overrides, task="test/Digits-v0"):
        settings = [f"model={tiny_model('talker')}", f"env.id={task}", "env.max_reply_tokens=24", "steps=2"]
        return load_recipe(None, [*settings, "tasks_per_step=2", "optimizer.learning_rate=0.01", *overrides])

    return make
