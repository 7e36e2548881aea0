"""What can be known of a model before its weights load."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe
from toolgym_agent import Renderer
from toolgym_trainer.modeling.processors import load_processor, why_no_images
from toolgym_trainer.modeling.wrappers import auto_class

_UNSTATED_CONTEXT = 32_768  # recurrent and ALiBi models state none
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Pretrained:
    tokenizer: PreTrainedTokenizerBase
    context_length: int
    end_tokens: frozenset[int]
    vocabulary_size: int
    attention_heads: int | None = None
    processor_files: tuple[Path, ...] = ()
    name: str = ""
    why_no_images: str | None = "it is a text-only model"
    placeholder: int | None = None  # the id that stands for a part of an image

    def save(self, folder: Path, image_kwargs: Mapping[str, Any] | None = None) -> None:
        """Write what goes beside the weights. A tower is of no use without its processor's settings."""
        self.tokenizer.save_pretrained(folder)
        for path in self.processor_files:
            (folder / path.name).write_bytes(path.read_bytes())
            if image_kwargs:
                _set_image_defaults(folder / path.name, image_kwargs)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def renderer(
        self, template_kwargs: Mapping[str, Any] | None = None, image_kwargs: Mapping[str, Any] | None = None
    ) -> Renderer:
        """A model whose processor does not load can still be used on text."""
        processor, why = None, self.why_no_images
        try:
            with loading(self.name):
                processor = None if why else load_processor(self.name, read_config(self.name))
        except InputError as error:
            why = f"its image processor is missing or damaged ({error})"
        if why and image_kwargs:
            raise InputError(f"image_kwargs does not apply to {self.name}: {why}")
        renderer = Renderer(
            self.tokenizer,
            end_tokens=self.end_tokens,
            template_kwargs=template_kwargs,
            processor=processor,
            image_kwargs=image_kwargs,
        )
        renderer.why_no_images = why or ""
        return renderer


def inspect_model(name: str) -> Pretrained:
    """Read the tokenizer and settings of a hub model, a model's folder, or an adapter's folder."""
    if base := adapter_base(name):
        return inspect_model(base)
    config = read_config(name)
    text_config = config.get_text_config()
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        processor = _files(name, *_PROCESSOR_FILES) if text_config is not config else ()
        if processor and not tokenizer.chat_template:  # older wrappers keep it with the processor
            for path in _files(name, "chat_template.json"):
                tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{name} has no tokenizer files")
    context_length = getattr(text_config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    heads = getattr(text_config, "num_attention_heads", None)
    end_tokens = _end_tokens(name, text_config)
    why = why_no_images(config)
    images = why, None if why else config.image_token_id
    return Pretrained(
        tokenizer, context_length, end_tokens, text_config.vocab_size, heads, processor, name, *images
    )


def read_config(name: str) -> Any:
    """An adapter's folder gives its base's."""
    if base := adapter_base(name):
        return read_config(base)
    if not Path(name).is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise InputError(f"there is no model folder {name}")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        if seats := sorted(Path(name).glob("seats/*")):
            raise InputError(f"this run has an adapter for each seat, so name one, such as {seats[0]}")
        raise InputError(f"{name} holds no config.json, so it is not a model's folder")
    with loading(name):
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError as error:
            if Path(name).is_dir():
                raise
            raise OSError(f"there is no such folder, and the hub did not give it: {error}") from error
    if not auto_class(config):
        raise InputError(f"{name} is a {config.model_type} model, not a causal language model")
    return config


def require_trainable(name: str) -> None:
    """Such weights can sample and score, but can be neither stepped, merged into nor saved."""
    stored = getattr(read_config(name), "quantization_config", None) or {}
    if (method := stored.get("quant_method")) in ("bitsandbytes", "gptq", "awq"):
        raise InputError(
            f"{name} is quantised with {method}: name the model that it was made from, and to hold that in "
            "4 bits, set backend.kwargs.load_in_4bit=true"
        )


def adapter_base(name: str) -> str | None:
    """Return the base model's name, if `name` is the folder of a PEFT adapter."""
    path = Path(name, "adapter_config.json")
    if not path.is_file():
        return None
    with loading(name):
        return str(json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"])


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the many errors of the hub and of transformers into one line."""
    try:
        yield
    except ToolgymError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot load the model {name}: {describe(InputError(first_line or repr(error)))}"
        ) from error


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """torch, safetensors and tokenizers each report a full disk with an error of their own."""
    try:
        yield
    except ToolgymError:
        raise
    except Exception as error:
        raise InfrastructureError(f"cannot write {folder}: {describe(error)}") from error


def _set_image_defaults(path: Path, image_kwargs: Mapping[str, Any]) -> None:
    """The image processor's settings have a file of their own, or else a key in the processor's."""
    stored = json.loads(path.read_bytes())
    own = stored if path.name == "preprocessor_config.json" else stored.get("image_processor")
    if own is not None:
        own.update(image_kwargs)
        path.write_text(json.dumps(stored, indent=2), encoding="utf-8")


def _files(name: str, *wanted: str) -> tuple[Path, ...]:
    """Return those that the model has."""
    paths = []
    for file in wanted:
        with suppress(OSError):
            paths.append(Path(str(cached_file(name, file))))
    return tuple(filter(Path.is_file, paths))


def _end_tokens(name: str, config: PreTrainedConfig) -> frozenset[int]:
    listed = [getattr(config, "eos_token_id", None)]
    with suppress(OSError):  # the file is optional
        listed.append(GenerationConfig.from_pretrained(name).eos_token_id)
    each = (entry if isinstance(entry, list) else [entry] for entry in listed if entry is not None)
    return frozenset(token for entry in each for token in entry)
