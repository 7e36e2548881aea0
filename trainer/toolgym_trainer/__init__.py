"""The training loop, its algorithms, and the backends that it runs on.

torch loads only once a model is needed.
"""

from toolgym_trainer.backend import AdamParams, Backend, Datum, LoraParams, LossOutput, Model, make_backend
from toolgym_trainer.exporting import export
from toolgym_trainer.monitor import Monitor
from toolgym_trainer.recipe import Recipe, load_recipe
from toolgym_trainer.training import train

__all__ = [
    "AdamParams",
    "Backend",
    "Datum",
    "LoraParams",
    "LossOutput",
    "Model",
    "Monitor",
    "Recipe",
    "export",
    "load_recipe",
    "make_backend",
    "train",
]
