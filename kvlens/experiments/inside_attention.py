"""A real token's queries, and where they put their attention."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvlens.engines import Engine, Prefill


@dataclass(frozen=True)
class Queries:
    """What one layer's attention was given for one new token, apart from the cached keys."""

    queries: Tensor  # [heads, key_dim]
    scale: float
    own_key: Tensor  # [heads or kv_heads, key_dim]: a token also attends to itself
    bias: Tensor | None  # [heads or 1, tokens + 1]: the mask, and any bias by distance

    def weights(self, keys: Tensor) -> Tensor:
        """keys [kv_heads, the newest tokens, key_dim] -> [heads, those tokens + 1]."""
        kv_heads, tokens, key_dim = keys.shape
        cached = (self.queries.view(kv_heads, -1, key_dim) @ keys.mT).flatten(0, 1)
        own = (self.queries.view(len(self.own_key), -1, key_dim) @ self.own_key[:, :, None]).flatten(0, 1)
        scores = torch.cat([cached, own], dim=1) * self.scale
        return (scores if self.bias is None else scores + self.bias[:, -tokens - 1 :]).softmax(-1)


class _Listener(TorchFunctionMode):
    """Overhears scaled dot-product attention. Unlike the bridge, it also hears models such as Falcon."""

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[Queries] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (kwargs or {})
            query, mask = given["query"][0, :, -1].float().cpu(), given.get("attn_mask")
            if mask is not None:
                mask = mask[0, :, -1].cpu()
                mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
            scale = given.get("scale") or query.shape[-1] ** -0.5
            own_key = given["key"][0, :, -1].to("cpu", torch.float32, copy=True)
            self.heard.append(Queries(query.contiguous(), scale, own_key, mask))
        return func(*args, **(kwargs or {}))


def first_queries(engine: Engine, prefill: Prefill) -> dict[int, Queries]:
    """By layer, those of the first new token. Empty if the model computes attention in a way of its own."""
    with _Listener() as listener:
        # transformers' pass, whatever the engine: a compiled step has no such call to overhear.
        Engine.step(engine, prefill.logits.argmax()[None], copy.deepcopy(prefill.cache))
    layers = [shape.index for shape in engine.geometry.attention_layers]
    return dict(zip(layers, listener.heard, strict=False)) if len(listener.heard) >= len(layers) else {}


def moved(exact: Tensor, quantized: Tensor) -> Tensor:
    """The share of each head's attention that went to other tokens."""
    return (exact - quantized).abs().sum(-1) / 2
