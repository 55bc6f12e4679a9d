"""Which runtime has a cache without KV Lens, and how to select it there."""

import json

from kvlens.caches.backend import Deployment
from kvlens.caches.fp8 import Fp8
from kvlens.caches.full import Full
from kvlens.caches.half import Half
from kvlens.caches.llamacpp import Llamacpp
from kvlens.caches.spec import CacheSpec, parse_spec
from kvlens.caches.stock import GroupwiseBackend
from kvlens.geometry import Geometry

__all__ = ["Deployment", "deployment"]


def deployment(spec: str | CacheSpec, geometry: Geometry | None = None) -> Deployment | None:
    """None for what only KV Lens has: `packed`, calibrated scales and choices by layer.

    With `geometry`, also None where transformers' quantized caches refuse the model.
    """
    spec = parse_spec(spec)
    backend = spec.backend
    if isinstance(backend, Full):
        return Deployment("transformers", 'cache_implementation="dynamic"')
    if spec.named_layers:
        return None
    if isinstance(backend, Half):
        return Deployment("llama.cpp", "-ctk f16 -ctv f16")
    if isinstance(backend, Fp8) and backend.is_stock:
        return _in_transformers({"backend": "fp8"}, geometry)
    if isinstance(backend, GroupwiseBackend):
        axis_key, axis_value = backend.axes()
        config = {
            "backend": backend.name,
            "nbits": backend.bits.keys,
            "axis_key": axis_key,
            "axis_value": axis_value,
            "q_group_size": backend.group,
            "residual_length": backend.residual,
        }
        return _in_transformers(config, geometry)
    return backend.deployment() if isinstance(backend, Fp8 | Llamacpp) else None


def _in_transformers(config: dict[str, object], geometry: Geometry | None) -> Deployment | None:
    if geometry and (geometry.stateful_layers or any(shape.window for shape in geometry.attention_layers)):
        return None
    return Deployment("transformers", f'cache_implementation="quantized", cache_config={json.dumps(config)}')
