"""Which models can be shown images, and loading the processor that prepares them."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoTokenizer


@dataclass(frozen=True)
class Family:
    """How a family's tokens of one image attend to each other, if not causally.

    Attributes:
        token_types: The input that marks those tokens for the model's own masks.
        only_in_windows: They see each other only in the layers with a sliding window.
    """

    token_types: str | None = None
    only_in_windows: bool = False


# A family may add an image's features anywhere, so only those are listed that are tested against stock.
_FAMILIES = {
    **dict.fromkeys(("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), Family()),
    "gemma3": Family("token_type_ids"),
    "gemma4": Family("mm_token_type_ids", only_in_windows=True),
}


def family_of(config: Any) -> Family | None:
    if why_no_images(config):
        return None
    is_causal = config.model_type == "gemma4" and config.text_config.use_bidirectional_attention != "vision"
    return Family() if is_causal else _FAMILIES[config.model_type]


def why_no_images(config: Any) -> str | None:
    if getattr(config, "vision_config", None) is None:
        return "it is a text-only model"
    if config.model_type not in _FAMILIES:
        return f"it is a {config.model_type} model, and images work with {', '.join(sorted(_FAMILIES))}"
    return None


def load_processor(name: str, config: Any) -> Any:
    """Without its parts for video and audio, which need torchvision. It may change its tokenizer."""
    # The name at the top of transformers 5.17 asks for torchvision too.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    stock: Any = PROCESSOR_MAPPING[type(config)]
    kind = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = inspect.signature(stock).parameters
    settings = {key: value for key, value in stock.get_processor_dict(name)[0].items() if key in accepted}
    parts = dict.fromkeys(stock.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False),
        "tokenizer": AutoTokenizer.from_pretrained(name, trust_remote_code=False),
    }
    return kind(**settings | parts)
