"""A cache's size, counted from the storage that it really holds."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from kvlens.caches.buffer import Buffer


def cache_bytes(cache: Cache) -> int:
    """Bytes of codes, scales, zero points, exact tokens and spare capacity. Takes any transformers cache."""
    storages = (tensor.untyped_storage() for layer in cache.layers for tensor in _tensors(vars(layer)))
    return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())


def _tensors(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        # A tensor subclass, such as quanto's, reports its unpacked size: count what is inside it.
        if hasattr(holder, "__tensor_flatten__"):
            yield from _tensors([getattr(holder, name) for name in holder.__tensor_flatten__()[0]])
        elif holder.ndim or holder.is_floating_point():  # not transformers' token counters
            yield holder
    elif isinstance(holder, Buffer):
        yield holder.data
    elif isinstance(holder, CacheLayerMixin):
        yield from _tensors(vars(holder))
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            if not isinstance(item, int | str | None):
                yield from _tensors(item)
