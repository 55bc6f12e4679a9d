"""What an experiment may ask of whatever runs the model."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import Cache

from kvlens.caches import CacheSpec
from kvlens.caches.feeding import steps_until_flush
from kvlens.caches.size import Usage
from kvlens.geometry import Geometry
from kvlens.runs import Watch, ignore


@dataclass(frozen=True)
class Prefill:
    """One exact pass over a prompt, from which every lane's cache is filled."""

    token_ids: tuple[int, ...]
    logits: Tensor  # [vocabulary], for the first new token
    cache: Cache
    seconds: float
    reused: bool = False


class Engine(Protocol):
    """The methods that have a body suit any cache that is made of our layers."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    geometry: Geometry
    device: torch.device
    dtype: torch.dtype
    measures_peak: bool = True  # whether torch's allocator sees all that a step allocates

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        """`Engine(model, tokenizer)` gives the engine that runs any transformers model."""
        from kvlens.engines.forward import TransformersEngine

        return object.__new__(TransformersEngine if cls is Engine else cls)  # type: ignore[return-value]

    @abstractmethod
    def prefill(self, token_ids: list[int], watch: Watch = ignore) -> Prefill: ...

    @abstractmethod
    def fill_cache(self, spec: CacheSpec, prefill: Prefill, watch: Watch = ignore) -> Cache:
        """The cache that `spec` would hold after that prefill."""

    @abstractmethod
    def step(self, tokens: Tensor, cache: Cache) -> Tensor:
        """tokens [batch] -> the next logits [batch, vocabulary]."""

    def step_together(self, tokens: Sequence[int], caches: Sequence[Cache]) -> Tensor:
        """One token for each cache, of one sequence each -> the next logits [caches, vocabulary]."""
        pairs = zip(tokens, caches, strict=True)
        return torch.cat([self.step(torch.tensor([token]), cache) for token, cache in pairs])

    def copy_cache(self, cache: Cache) -> Cache:
        return copy.deepcopy(cache)

    def usage(self, cache: Cache) -> Usage:
        return Usage.of(cache, has_state=self.geometry.stateful_layers > 0)

    def steps_until_flush(self, cache: Cache) -> int | None:
        return steps_until_flush(cache)
