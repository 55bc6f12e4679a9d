"""The attention bridge. `Cache.update` sees neither query nor mask, but an attention function sees
both, and whatever `update` returned. Ours passes a handle's query on to its layer, and everything
else to the model's original attention.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvlens.caches.fused import Handle
from kvlens.kernels.layout import MASKED

# Flash and flex attention are found by name and have masks of their own, so they are left alone.
_BRIDGE_FOR = {"sdpa": "kvlens_sdpa", "eager": "kvlens_eager"}
_FEATURES_WE_LACK = ("s_aux", "position_bias", "head_mask")


def connect(model: Any) -> Callable[[], bool]:
    """Route the model's attention through the bridge, if it can be. The result tells whether it still is."""
    config = model.config.get_text_config(decoder=True)
    uses_interface = "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[_modeling_module(model)])
    if uses_interface and config._attn_implementation in _BRIDGE_FOR:
        config._attn_implementation = _BRIDGE_FOR[config._attn_implementation]
    return lambda: uses_interface and config._attn_implementation_internal in _BRIDGE_FOR.values()


def _modeling_module(model: Any) -> str:
    """Where the attention is defined, also when the model is wrapped or subclassed."""
    modules = (type(part) for part in model.modules())
    return next((kind for kind in modules if "Attention" in kind.__name__), type(model)).__module__


def _attention(
    original: str, module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **kwargs: Any
) -> Any:
    mask = attention_mask
    if isinstance(key, Handle):
        wants_more = kwargs.get("output_attentions") or any(
            kwargs.get(name) is not None for name in _FEATURES_WE_LACK
        )
        if key.is_prefill or wants_more:
            key, value = key.to_tensors(None if mask is None else _visible(mask[:, 0]).any(1))
        else:
            scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
            output = key.attend(query.detach(), _as_bias(mask, len(query)), scale, kwargs.get("softcap"))
            return output.to(query.dtype).transpose(1, 2).contiguous(), None
    if original == "eager":  # each model file has its own
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = ALL_ATTENTION_FUNCTIONS[original]
    return function(module, query, key, value, mask, **kwargs)


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2


def _as_bias(mask: Tensor | None, batch: int) -> Tensor | None:
    if mask is None:
        return None
    bias = torch.where(_visible(mask), 0.0 if mask.dtype == torch.bool else mask.float(), MASKED)
    return bias.float().expand(batch, -1, -1, -1)


for _original, _bridge in _BRIDGE_FOR.items():
    AttentionInterface.register(_bridge, partial(_attention, _original))
    # Without a mask function of the same name, transformers silently passes no mask.
    AttentionMaskInterface.register(_bridge, ALL_MASK_ATTENTION_FUNCTIONS[_original])
