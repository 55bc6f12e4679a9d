"""KV Lens: what quantizing a language model's key-value cache costs, and what it saves."""

import os
from typing import TYPE_CHECKING, Any

from kvlens.errors import InputError

if TYPE_CHECKING:
    from kvlens.caches import cache_bytes, make_cache, parse_spec, prefill_in_chunks

__version__ = "0.1.0"
__all__ = ["InputError", "cache_bytes", "make_cache", "parse_spec", "prefill_in_chunks"]

# An idle GNU OpenMP thread spins for milliseconds. When a browser takes one of two cores, it spins in
# the way of the thread that it waits for, hundreds of times a step. This counts only before torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `kvlens --help` should not.
    if name in __all__:
        from kvlens import caches

        return getattr(caches, name)
    raise AttributeError(f"module 'kvlens' has no attribute {name!r}")
