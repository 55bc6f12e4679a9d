"""Several caches of one length as the rows of one batch, so that a forward pass reads the weights once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


class Together(Cache):
    """Works only through the attention bridge. A cache that raises is left out from then on."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self.faults: dict[int, Exception] = {}  # by row
        by_layer = zip(*(cache.layers for cache in caches), strict=True)
        super().__init__(layers=[_Layers(layers, self.faults) for layers in by_layer])


class Parted(NamedTuple):
    """What `update` returns in place of keys and values."""

    layers: "_Layers"
    keys: Tensor  # [caches, kv_heads, 1, key_dim]
    values: Tensor

    def attend(self, attention: Callable[..., Any], query: Tensor, mask: Tensor | None) -> Tensor:
        """Each row through its own cache. Returns [caches, 1, heads, value_dim]."""
        outputs = query.new_zeros(len(query), 1, query.shape[1], self.values.shape[-1])
        for row, layer in enumerate(self.layers.each):
            if row not in self.layers.faults:
                own = slice(row, row + 1)
                try:
                    stored = layer.update(self.keys[own], self.values[own])
                    outputs[own] = attention(query[own], *stored, None if mask is None else mask[:1])[0]
                except Exception as error:  # a backend's library can fail in any way
                    self.layers.faults[row] = error
        return outputs


class _Layers(CacheLayerMixin):
    def __init__(self, layers: Sequence[Any], faults: dict[int, Exception]) -> None:
        super().__init__()
        self.each, self.faults, self.is_sliding = layers, faults, layers[0].is_sliding
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        parted = Parted(self, key_states, value_states)
        return parted, parted

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Each cache's layer has its own."""

    def get_seq_length(self) -> int:
        return int(self.each[0].get_seq_length())

    def get_mask_sizes(self, query_length: int) -> Any:
        return self.each[0].get_mask_sizes(query_length)

    def get_max_length(self) -> int:
        return int(self.each[0].get_max_length())
