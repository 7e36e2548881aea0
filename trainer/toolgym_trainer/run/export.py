"""A checkpoint as a plain model or adapter, for transformers, peft and vLLM."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from toolgym.errors import InputError, require_choice
from toolgym_trainer.run.folder import RunFolder, model_location
from toolgym_trainer.system import files
from toolgym_trainer.system.process import require_train_extra

logger = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16")


def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    best: bool = False,
    merge: bool = False,
    dtype: str = "float32",
) -> Path:
    """Write a run's last checkpoint, or a checkpoint's folder, to a new folder. Return the checkpoint.

    Args:
        best: Take the run's checkpoint with the highest test reward.
        merge: Write an adapter and its base as one model.
        dtype: The precision of the weights. Rounding to 16 bits loses the smallest updates.
    """
    require_choice("dtype", dtype, DTYPES)
    checkpoint, out = _find_checkpoint(Path(source).expanduser(), best), files.require_unused(Path(out))
    require_train_extra()
    import torch
    from safetensors.torch import load_file, save_file

    from toolgym_trainer.modeling.adapter_files import ADAPTER_FILE, CONFIG_FILE
    from toolgym_trainer.modeling.load import load_module
    from toolgym_trainer.modeling.pretrained import (
        adapter_base,
        inspect_model,
        loading,
        require_trainable,
        saving,
    )

    name, precision = str(checkpoint), getattr(torch, dtype)
    if (base := adapter_base(name)) and adapter_base(base) and not merge:
        raise InputError(f"this adapter's base is the adapter {base}, which peft cannot load: add --merge")
    pretrained = inspect_model(name)
    require_trainable(name)
    settings = _run_settings(checkpoint, Path(source).expanduser())
    renderer = pretrained.renderer(settings.get("template_kwargs"))
    pretrained.tokenizer.chat_template = renderer.exported_template()
    with files.atomically(out) as folder, saving(out):
        folder.mkdir()
        if base and not merge:
            shutil.copy(checkpoint / CONFIG_FILE, folder)
            with loading(name):
                tensors = load_file(checkpoint / ADAPTER_FILE)
            save_file({key: value.to(precision) for key, value in tensors.items()}, folder / ADAPTER_FILE)
        else:
            module = load_module(name, precision).to(precision)
            module.generation_config.eos_token_id = sorted(renderer.end_tokens)
            module.save_pretrained(folder)
        pretrained.save(folder, settings.get("image_kwargs"))
        files.make_readable(folder)
    return checkpoint


def _run_settings(checkpoint: Path, source: Path) -> dict[str, Any]:
    """Return those of the run that `source` is, or that holds `checkpoint`."""
    holders = (each.parent for each in checkpoint.absolute().parents if each.name == "checkpoints")
    run = next((run for run in map(RunFolder, (source, *holders)) if run.config.is_file()), None)
    is_run = run and not (run.path / "config.json").is_file()
    return dict(run.settings()) if run and is_run else {}


def _find_checkpoint(source: Path, best: bool) -> Path:
    if not source.is_dir():
        raise InputError(f"there is no run or checkpoint folder {source}")
    if not best:
        return Path(model_location(str(source)))
    if not (found := RunFolder(source).best_model()):
        raise InputError(f"{source} holds no checkpoint with a test reward, so none is the best")
    if not found[0]:
        logger.warning("No checkpoint beat the starting weights, so those are the best.")
    return Path(found[1])
