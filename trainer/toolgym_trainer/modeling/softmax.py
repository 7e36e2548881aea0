"""The two passes of an update over (rows, vocabulary) logits. Neither makes another tensor of that size."""

import torch
from torch import Tensor

LEAST_LOGPROB = -1e30  # a model may rule a token out, and 0 * -inf is not 0


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature in (0, 1) else logits.float() / temperature


class Softmax:
    """Below, z is the tempered logits and p is softmax(z)."""

    def statistics(self, logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """Return each row's log(sum(exp(z))), and its entropy."""
        log_sums, entropies = [], []
        for part in logits.split(_rows_in_a_part(logits)):
            scaled = tempered(part, temperature)
            logprobs = scaled.log_softmax(-1).clamp_(min=LEAST_LOGPROB)
            log_sums.append(scaled.amax(-1) - logprobs.amax(-1))
            entropies.append(-torch.linalg.vecdot(scaled.softmax(-1), logprobs))
        return torch.cat(log_sums), torch.cat(entropies)

    def spread(
        self, logits: Tensor, log_sums: Tensor, entropies: Tensor, factors: Tensor, temperature: float
    ) -> None:
        """Overwrite the logits with p * (a + b * (log(p) + entropy)). `factors` has each row's a and b."""
        has_entropy, size = bool(factors[:, 1].any()), _rows_in_a_part(logits)
        for part, own, entropy in zip(
            *(each.split(size) for each in (logits, factors, entropies)), strict=True
        ):
            scaled, weights = tempered(part, temperature), own[:, :1]
            if has_entropy:
                logprobs = scaled.log_softmax(-1).clamp_(min=LEAST_LOGPROB)
                weights = logprobs.add_(entropy[:, None]).mul_(own[:, 1:]).add_(weights)
            torch.mul(scaled.softmax(-1), weights, out=part)


def _rows_in_a_part(logits: Tensor) -> int:
    """So few that a copy of them costs little, and on a CPU stays in the cache."""
    return max((2**19 if logits.is_cpu else 2**24) // logits.shape[1], 1)
