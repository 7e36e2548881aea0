"""The vision tower: each image is encoded once, and its features replace its placeholders' embeddings."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cachetools
import torch
from torch import Tensor

from toolgym.errors import InputError
from toolgym_agent.image_tokens import ImageToken, PromptImage, image_tokens
from toolgym_trainer.modeling.pretrained import loading
from toolgym_trainer.modeling.processors import Family, load_processor
from toolgym_trainer.modeling.wrappers import towers

_CACHE_BYTES = 2**29


class Vision:
    """Features are (1 + extra, placeholders, width). Qwen3-VL adds each extra one after an early layer.

    Attributes:
        in_step: Given the images that this rank must encode, it returns those that it is to encode.
            A sharded tower must be called equally often on every rank.
    """

    def __init__(self, module: Any, family: Family, device: torch.device) -> None:
        self.family = family
        self.is_trained = False
        self.images_encoded = 0
        self.in_step: Callable[[list[PromptImage]], list[PromptImage]] = list
        self._module = module
        self._device = device
        self._features = cachetools.LRUCache[int, Tensor](_CACHE_BYTES, lambda each: each.nbytes)

    def unfreeze(self) -> None:
        names = {layer: name for name, layer in self._module.named_modules()}
        for tower in towers(self._module):
            tower.requires_grad_("audio" not in names[tower])
        self.is_trained = True

    def forget(self) -> None:
        """Call it when the tower's weights change."""
        self._features.clear()

    @contextmanager
    def showing(
        self, tokens: Sequence[int], own_attention: Callable[[], AbstractContextManager[Any]]
    ) -> Iterator[None]:
        """The pass inside reads `tokens`, row after row, with their images.

        The tower runs within that pass, since FSDP needs the whole model to be entered first.
        """
        found = [*image_tokens(tokens)]

        def replace_embeddings(decoder: Any, arguments: Any, inputs: dict[str, Any]) -> None:
            with own_attention():
                features = self._features_of([token.image for _, token in found])
            inputs |= _with_features(inputs["inputs_embeds"], found, features)

        with self._module.get_decoder().register_forward_pre_hook(replace_embeddings, with_kwargs=True):
            yield

    def _features_of(self, images: list[PromptImage]) -> list[tuple[int, Tensor]]:
        learns = self.is_trained and torch.is_grad_enabled()
        wanted = {image.key: image for image in images}
        known = {} if learns else {key: self._features[key] for key in wanted if key in self._features}
        found = [*known.items()]
        for image in self.in_step([image for key, image in wanted.items() if key not in known]):
            with torch.set_grad_enabled(learns):
                found.append((image.key, features := self._encode(image)))
            if not learns and features.nbytes <= _CACHE_BYTES:
                self._features[image.key] = features
        return found

    def _encode(self, image: PromptImage) -> Tensor:
        self.images_encoded += 1
        processor, encode = self._processor, self._module.base_model.get_image_features
        inputs = processor(
            text=[processor.image_token],
            images=[[image.file.pixels()]],
            images_kwargs=json.loads(image.settings),
            return_tensors="pt",
        )
        taken = inputs.keys() & inspect.signature(encode).parameters.keys()
        output = encode(**{name: inputs[name].to(self._device) for name in taken}, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        features = torch.stack([torch.cat([*each]).flatten(0, -2) for each in map(_as_parts, levels)])
        if features.shape[1] != image.length:
            raise InputError(
                f"with the image settings {image.settings}, the processor writes {image.length} tokens for "
                f"an image, and the vision tower gives {features.shape[1]}"
            )
        return features

    @functools.cached_property
    def _processor(self) -> Any:
        with loading(name := self._module.name_or_path):
            return load_processor(name, self._module.config)


def _as_parts(features: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [features] if isinstance(features, Tensor) else features


def _with_features(
    embeddings: Tensor, found: list[tuple[int, ImageToken]], features: list[tuple[int, Tensor]]
) -> dict[str, Any]:
    """Return the language model's changed inputs. All features join the graph, even another rank's."""
    if not features:
        return {}
    starts, size = {}, 0
    for key, own in features:
        starts[key], size = size, size + own.shape[1]
    rows = [starts[token.image.key] + token.row for _, token in found]
    first, *extra = torch.cat([own for _, own in features], 1)[:, rows].to(embeddings.dtype)
    is_image = torch.zeros(embeddings.shape[:2], dtype=torch.bool, device=embeddings.device)
    is_image.view(-1)[[place for place, _ in found]] = True
    changed = {"inputs_embeds": embeddings.index_put((is_image,), first)}
    return changed | ({"visual_pos_masks": is_image, "deepstack_visual_embeds": extra} if extra else {})
