"""The list of backends. Menus, the spec grammar and the shared tests all follow from it."""

from functools import cache

import torch

from kvlens.caches.backend import Backend, Bits
from kvlens.caches.fp8 import Fp8
from kvlens.caches.full import Full
from kvlens.caches.half import Half
from kvlens.caches.hqq import Hqq
from kvlens.caches.llamacpp import Llamacpp
from kvlens.caches.packed import Packed
from kvlens.caches.quanto import Quanto
from kvlens.errors import first_line
from kvlens.geometry import LayerShape

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (Full, Half, Quanto, Hqq, Fp8, Llamacpp, Packed)
}


@cache
def unavailable_reason(name: str) -> str | None:
    """Why a backend does not work here, and the fix. It is judged by a round trip, not by version numbers."""
    backend = BACKENDS[name]
    states = torch.randn(1, 2, 129, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    try:
        layer = backend(Bits(backend.widths[0], backend.widths[0])).make_layer(LayerShape(0, 2, 64, 64))
        layer.fill(states[:, :, :128], states[:, :, :128])
        error = max(
            (back - states).square().mean() for back in layer.update(states[:, :, 128:], states[:, :, 128:])
        )
        if not error < 0.05:
            raise ValueError(f"a tensor came back with a mean squared error of {error:.2g}")
    except Exception as error:  # a missing or mismatched library can fail in any way
        return (
            f"{name} does not work here ({first_line(error)}). Fix: {backend.install or 'reinstall KV Lens'}"
        )
    return None
