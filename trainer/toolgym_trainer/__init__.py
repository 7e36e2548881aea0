"""GRPO, and the backends that it runs on. torch loads only once a model is needed."""

from toolgym_trainer.backend import AdamParams, Backend, Datum, LoraParams, LossOutput, Model, make_backend
from toolgym_trainer.loop import train
from toolgym_trainer.monitor import Monitor
from toolgym_trainer.recipe import Recipe, load_recipe

__all__ = [
    "AdamParams",
    "Backend",
    "Datum",
    "LoraParams",
    "LossOutput",
    "Model",
    "Monitor",
    "Recipe",
    "load_recipe",
    "make_backend",
    "train",
]
