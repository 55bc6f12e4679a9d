"""KV Lens: what quantizing a language model's key-value cache costs, and what it saves."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["InputError", "cache_bytes", "make_cache", "parse_spec", "prefill_in_chunks"]

from kvlens.errors import InputError

if TYPE_CHECKING:
    from kvlens.caches import cache_bytes, make_cache, parse_spec, prefill_in_chunks


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `kvlens --help` should not.
    if name in __all__:
        from kvlens import caches

        return getattr(caches, name)
    raise AttributeError(f"module 'kvlens' has no attribute {name!r}")
