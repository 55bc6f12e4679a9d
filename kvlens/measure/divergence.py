"""Distributions over the next token: choosing from them, and comparing them."""

import torch
from torch import Tensor


def log_probabilities(logits: Tensor) -> Tensor:
    """In float64, since a good cache's KL is below float32's rounding."""
    logits = logits.cpu().double()
    result = logits.log_softmax(-1)
    if result.isnan().any():
        raise FloatingPointError("the model's output holds NaN or infinity")
    return result


def kl_divergence(reference: Tensor, lane: Tensor) -> Tensor:
    """KL(reference || lane) in nats, from log-probabilities [..., vocabulary]."""
    terms = reference.exp() * (reference - lane)
    return terms.nan_to_num_(nan=0.0).sum(-1).clamp_min(0)  # 0 * log 0 is 0


class Sampler:
    """Greedy, or with a temperature. All lanes add the same Gumbel noise at a step and take the largest,
    so equal distributions give equal tokens, and close ones rarely part."""

    def __init__(self, temperature: float, seed: int) -> None:
        self._temperature = temperature
        self._generator = torch.Generator().manual_seed(seed)
        self._noise: Tensor | None = None

    def next_step(self) -> None:
        self._noise = None

    def choose(self, log_probs: Tensor) -> int:
        if self._temperature == 0:
            return int(log_probs.argmax())
        if self._noise is None:
            self._noise = -torch.empty_like(log_probs).exponential_(generator=self._generator).log()
        return int((log_probs + self._temperature * self._noise).argmax())
