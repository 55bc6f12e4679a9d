"""Reading a prompt through a quantized cache, as llama.cpp and most of vLLM's kernels do."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kvlens.caches.feeding import call_model, tokens_in_next_pass
from kvlens.caches.layer import our_layers

CHUNK_TOKENS = 512


@torch.no_grad()
def read_through(model: Any, input_ids: Tensor, cache: Cache) -> Tensor:
    """Fill an empty cache as decoding every token would. Returns the last logits, [batch, vocabulary]."""
    # Our layers hand their first update back exact, so that one is a single token and is read back.
    logits = call_model(model, input_ids[:, :1], _ReadingBack(layers=cache.layers))
    input_ids = input_ids[:, 1:]
    while input_ids.shape[1]:
        count = tokens_in_next_pass(model, cache, min(input_ids.shape[1], CHUNK_TOKENS))
        logits, input_ids = call_model(model, input_ids[:, :count], cache), input_ids[:, count:]
    return logits[:, -1]


class _ReadingBack(Cache):
    """Stores into another cache's layers, and shows attention what they then hold."""

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        handle, _ = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if not isinstance(handle, Tensor):
            handle.to_tensors()  # a fused layer stores nothing until it is asked
        (layer,) = our_layers(Cache(layers=[self.layers[layer_idx]]))
        keys, values = layer.read_back()
        return keys.to(key_states.dtype), values.to(value_states.dtype)
