"""Sparse attention, which can be sized though not run: beside its cache it keeps streams of its own."""

from collections import Counter
from dataclasses import replace
from typing import Any

from kvlens.geometry import Geometry, UnknownCache
from kvlens.runs.plan import Stream

_INDEXED = "indexed_attention"  # picks the tokens to attend to by small keys of their own (DeepSeek-V3.2)
_COMPRESSED = ("compressed_sparse_attention", "heavily_compressed_attention")  # DeepSeek-V4


def is_sparse(config: Any) -> bool:
    return bool({_INDEXED, *_COMPRESSED} & set(_layer_kinds(config)))


def sparse_geometry(config: Any) -> tuple[Geometry, list[Stream]]:
    config = config.get_text_config(decoder=True)
    return _indexed(config) if _INDEXED in _layer_kinds(config) else _compressed(config)


def _layer_kinds(config: Any) -> list[str]:
    return list(getattr(config.get_text_config(decoder=True), "layer_types", None) or [])


def _indexed(config: Any) -> tuple[Geometry, list[Stream]]:
    if getattr(config, "index_group_size", 1) != 1 or not hasattr(config, "index_head_dim"):
        raise UnknownCache("This model's indexer pools tokens in a way that KV Lens does not know.")
    geometry = Geometry.from_config(config, read_as={_INDEXED: "full_attention"})
    kinds = _layer_kinds(config)
    modes = getattr(config, "indexer_types", None) or ["full"] * len(kinds)  # the others borrow a choice
    layers = sum(kind == _INDEXED and mode == "full" for kind, mode in zip(kinds, modes, strict=True))
    return geometry, [Stream(what="indexer keys", layers=layers, channels=config.index_head_dim)]


def _compressed(config: Any) -> tuple[Geometry, list[Stream]]:
    """Each layer keeps a short window, and one entry for every few tokens before it."""
    if not all(
        kind in getattr(config, "compress_rates", ()) for kind in {*_layer_kinds(config)} & {*_COMPRESSED}
    ):
        raise UnknownCache("This model compresses its cache in a way that KV Lens does not know.")
    geometry = Geometry.from_config(config, read_as=dict.fromkeys(_COMPRESSED, "sliding_attention"))
    # One vector is both key and value, as a latent is.
    sizes = {"key_dim": config.head_dim - config.qk_rope_head_dim, "value_dim": config.qk_rope_head_dim}
    shapes = tuple(replace(shape, **sizes) for shape in geometry.attention_layers)
    streams = []
    for kind, layers in Counter(kind for kind in _layer_kinds(config) if kind in _COMPRESSED).items():
        common = {"layers": layers, "every": config.compress_rates[kind]}
        streams.append(Stream(what="compressed entries", channels=config.head_dim, **common))
        if kind == _COMPRESSED[0]:
            streams.append(Stream(what="indexer keys", channels=config.index_head_dim, **common))
    return replace(geometry, attention_layers=shapes, latent=True), streams
