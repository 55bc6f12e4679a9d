"""Which runtime has a cache without KV Lens, and how to select it there."""

from typing import Any

from kvlens.caches.backend import Deployment
from kvlens.caches.spec import CacheSpec, parse_spec
from kvlens.geometry import Geometry

__all__ = ["Deployment", "deployment", "transformers_config"]


def deployment(spec: str | CacheSpec, geometry: Geometry | None = None) -> Deployment | None:
    """None for what only KV Lens has: `packed`, calibrated scales and choices by layer.

    With `geometry`, also None where transformers' quantized caches refuse the model.
    """
    spec = parse_spec(spec)
    if spec.named_layers and not spec.backend.follows_dtype:
        return None
    is_plain = not geometry or not (
        geometry.stateful_layers or any(shape.window for shape in geometry.attention_layers)
    )
    return spec.backend.deployment() if is_plain or not spec.backend.transformers_config() else None


def transformers_config(spec: str) -> dict[str, Any] | None:
    """Arguments for transformers' QuantizedCache: empty for `full`, None if it has no such cache."""
    parsed = parse_spec(spec)
    return None if parsed.named_layers else parsed.backend.transformers_config()
