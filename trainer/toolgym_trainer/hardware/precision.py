"""Whether a run computes in bfloat16, where its recipe does not say."""

import json
from pathlib import Path

import torch

from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import OWN_BACKENDS
from toolgym_trainer.modeling.fast_paths.blocks import FAMILIES
from toolgym_trainer.modeling.pretrained import loading, read_config
from toolgym_trainer.run.checkpoints import STATE_FILE, Checkpoints
from toolgym_trainer.run.folder import model_location

MIN_WIDTH = 512  # a narrower model spends too little of its time in matrix products to gain


def cpu_has_bfloat16() -> bool:
    """torch also runs bfloat16 on CPUs that lack these instructions, more slowly than float32."""
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def with_precision(recipe: Recipe, checkpoints: Checkpoints | None) -> Recipe:
    """A run that goes on from a checkpoint keeps its precision, whatever machine it is on now."""
    backend = recipe.backend
    if backend.name not in OWN_BACKENDS or backend.kwargs.get("bfloat16") is not None:
        return recipe
    if checkpoints and (step := checkpoints.last):
        bfloat16 = _saved_precision(checkpoints.path(step))
    else:
        bfloat16 = _gains_on_this_cpu(recipe) or None
    if bfloat16 is None:
        return recipe
    chosen = backend.model_copy(update={"kwargs": backend.kwargs | {"bfloat16": bfloat16}})
    return recipe.model_copy(update={"backend": chosen})


def _saved_precision(checkpoint: Path) -> bool | None:
    """An older checkpoint does not say. It had the backend's own default, which has not changed."""
    with loading(str(checkpoint)):
        file = next(checkpoint.rglob(STATE_FILE), None)  # each agent has one, and they agree
        state = json.loads(file.read_bytes()) if file else {}
    return state.get("bfloat16")


def _gains_on_this_cpu(recipe: Recipe) -> bool:
    kwargs = recipe.backend.kwargs
    is_on_cpu = (kwargs.get("device") or ("cuda" if torch.cuda.is_available() else "cpu")) == "cpu"
    is_usual = (recipe.backend.name, recipe.sampler.name) == ("local", "builtin")
    if (
        not (is_on_cpu and is_usual and cpu_has_bfloat16())
        or kwargs.get("plain")
        or kwargs.get("load_in_4bit")
    ):
        return False
    config = read_config(model_location(recipe.model))
    return config.model_type in FAMILIES and bool(config.hidden_size >= MIN_WIDTH)
