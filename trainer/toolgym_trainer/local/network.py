"""A stock transformers model, run the tuned way or the plain way."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from toolgym_trainer.local.tree import ATTENTION, TreeBatch


class Network:
    """The weights stay in float32, where small updates survive. `bfloat16` is for the arithmetic alone."""

    def __init__(self, module: Any, device: torch.device, bfloat16: bool) -> None:
        self.module = module.to(device).eval()  # dropout would make the learner disagree with the sampler
        self.device = device
        self.bfloat16 = bfloat16
        self.vocabulary_size: int = module.get_input_embeddings().num_embeddings

    def tree_logits(self, batch: TreeBatch, rows: Sequence[int] | Tensor) -> Tensor:
        """(rows, vocabulary): the logits after the chosen rows, and no others."""
        config = self.module.config
        stock_attention = config._attn_implementation
        config._attn_implementation = ATTENTION
        try:
            with self._autocast():
                output = self.module(
                    input_ids=batch.tokens,
                    position_ids=batch.positions,
                    use_cache=False,
                    logits_to_keep=torch.as_tensor(rows, device=self.device),
                    tree=batch,
                )
        finally:
            config._attn_implementation = stock_attention
        logits: Tensor = output.logits.squeeze(0).float()
        return logits

    def plain_logits(self, tokens: Sequence[int]) -> Tensor:
        """(tokens, vocabulary): the logits after each token of one sequence."""
        with self._autocast():
            output = self.module(input_ids=torch.tensor([tokens], device=self.device), use_cache=False)
        logits: Tensor = output.logits.squeeze(0).float()
        return logits

    def plain_next_logits(self, tokens: Sequence[int], cache: Any) -> tuple[Tensor, Any]:
        """Return the logits after one sequence, and the model's own cache of it.

        `cache` holds all but the last token. It is None at first, and always for a model that keeps none.
        """
        unread = torch.tensor([tokens if cache is None else tokens[-1:]], device=self.device)
        with self._autocast():
            output = self.module(
                input_ids=unread, use_cache=True, **({} if cache is None else {"cache": cache})
            )
        return output.logits[0, -1].float(), output.get("cache")

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The one meaning of a logprob, for sampler and learner alike. Greedy sampling reports plain ones."""
    return (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
