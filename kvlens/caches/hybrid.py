"""A layer that holds a recurrent state beside its keys and values, as Falcon-H1's do."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvlens.caches.layer import Layer
from kvlens.caches.window import WindowedLayer


class HybridLayer(LinearAttentionLayer, CacheLayerMixin):
    """The recurrent state stays transformers'. Keys and values go to one of our layers."""

    is_compileable = False

    def __init__(self, inner: Layer | WindowedLayer, number_of_states: int) -> None:
        CacheLayerMixin.__init__(self)
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        self.inner = inner

    @property
    def is_sliding(self) -> bool:
        return self.inner.is_sliding

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.is_initialized = True
        return self.inner.update(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.inner.get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.inner.get_mask_sizes(query_length)

    def activate_past_recording(self, **kwargs: Any) -> None:
        super().activate_past_recording(**kwargs)
        if isinstance(self.inner, WindowedLayer):
            self.inner.activate_past_recording()

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self.inner.crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self.inner.reorder_cache(beam_idx)

    def reset(self) -> None:
        super().reset()
        self.inner.reset()
