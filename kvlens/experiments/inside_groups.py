"""One group of a stored layer: which numbers share a grid, and that grid's levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvlens.caches.backend import Backend
from kvlens.caches.fp8 import StockFp8Layer
from kvlens.caches.fused import FusedLayer
from kvlens.caches.hqq import Hqq
from kvlens.caches.layer import Layer
from kvlens.caches.llamacpp import BLOCK, LlamacppLayer
from kvlens.caches.packed_layer import PackedLayer
from kvlens.caches.stock import GroupwiseBackend
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.layout import key_tiers
from kvlens.runs.inside import Group

KEYS, VALUES = 0, 1
MOST_MEMBERS = 256  # a larger group is sampled
_ROTATED = ", after the rotation that spreads their outliers"


@dataclass(frozen=True)
class Stored:
    """One layer after the prompt. The pairs are keys and values, [kv_heads, tokens held, dim] in float32."""

    backend: Backend
    layer: Layer
    exact: tuple[Tensor, ...]
    restored: tuple[Tensor, ...]  # as attention reads them
    start: int  # the position of the oldest token held
    quantized_tokens: int
    largest: tuple[float, ...]  # over the whole prompt, also before a sliding window


def group_of(stored: Stored, kind: int, head: int) -> Group | None:
    """The group that holds this head's largest channel, at a token in the middle of the quantized ones."""
    layer, backend = stored.layer, stored.backend
    if not stored.quantized_tokens:
        return None
    channel = int(stored.exact[kind][head].square().mean(0).argmax())
    if isinstance(layer, PackedLayer):
        return _packed_group(stored, layer, kind, head, channel)
    token = stored.exact[kind].shape[1] // 2
    if isinstance(backend, GroupwiseBackend):
        return _stock_group(stored, backend, kind, (head, token, channel))
    if isinstance(layer, LlamacppLayer):
        return _llamacpp_group(stored, layer, kind, (head, token, channel))
    if isinstance(layer, FusedLayer | StockFp8Layer):
        return _float_group(stored, layer, kind, head, token)
    return None


def _packed_group(stored: Stored, layer: PackedLayer, kind: int, head: int, channel: int) -> Group:
    blocks, size = layer.stored_blocks(), layer.recipe.group
    assert blocks is not None
    sinks = set(blocks.sink_positions[0].tolist())
    quantized = [at for at in range(layer.block_starts[0], layer.block_starts[-1] + size) if at not in sinks]
    position = quantized[len(quantized) // 2]
    block, slot = divmod(position - layer.block_starts[0], size)
    exact, restored = stored.exact[kind][head], stored.restored[kind][head]
    bits = stored.backend.bits[kind]

    if kind == KEYS and blocks.keys_per_channel:
        positions = [at for at in quantized if 0 <= at - layer.block_starts[block] < size]
        tokens = torch.tensor(positions) - stored.start
        exact, restored = exact[tokens, channel], restored[tokens, channel]
        members = f"channel {channel} of tokens {positions[0]:,} to {positions[-1]:,}"
        order = blocks.key_order
        slot = channel if order is None else order[0, head, block].tolist().index(channel)
        tiers = key_tiers(stored.exact[kind].shape[-1], bits, order is not None)
        bits = [width for rows, width in tiers for _ in range(rows)][slot]
    else:
        exact, restored = exact[position - stored.start], restored[position - stored.start]
        members = f"all channels of token {position:,}"
        if kind == VALUES and blocks.rotation is not None:
            exact, restored = exact @ blocks.rotation.cpu(), restored @ blocks.rotation.cpu()
            members += _ROTATED
    scale, zero = (blocks.key_grids, blocks.value_grids)[kind][0, head, block, :, slot].tolist()
    return _group(members, exact, restored, zero + scale * torch.arange(2**bits), bits)


def _stock_group(stored: Stored, backend: GroupwiseBackend, kind: int, member: tuple[int, int, int]) -> Group:
    exact, restored = stored.exact[kind], stored.restored[kind]
    places, axis = torch.arange(exact.numel()).view(exact.shape), backend.axes()[kind]
    if axis == -1:
        groups = places.view(-1, backend.group, exact.shape[-1]).mT.flatten(0, 1)
    elif axis == 0 and isinstance(backend, Hqq):
        groups = places.view(backend.group, -1).mT
    else:
        groups = places.view(-1, backend.group)
    chosen = groups[(groups == places[member]).any(1)][0]
    heads, tokens, channels = torch.unravel_index(chosen, exact.shape)
    spans = [("channel", channels), ("token", tokens + stored.start)]
    members = " of ".join(_span(*span) for span in spans) + (
        f" of {_span('KV head', heads)}" if len(heads.unique()) > 1 else ""
    )
    # Both libraries stretch an even grid over the group, so its first and last level are in use.
    restored, bits = restored.flatten()[chosen], backend.bits[kind]
    levels = torch.linspace(float(restored.min()), float(restored.max()), 2**bits)
    return _group(members, exact.flatten()[chosen], restored, levels, bits)


def _llamacpp_group(stored: Stored, layer: LlamacppLayer, kind: int, member: tuple[int, int, int]) -> Group:
    store, (head, token, channel) = (layer.key_store, layer.value_store)[kind], member
    exact, restored = stored.exact[kind][head, token], stored.restored[kind][head, token]
    block = slice(channel // BLOCK * BLOCK, (channel // BLOCK + 1) * BLOCK)
    members = f"channels {block.start} to {block.stop - 1} of token {token + stored.start:,}"
    if store.rotation_block is not None:
        rotation = hadamard(len(exact), "cpu", store.rotation_block)
        exact, restored, members = exact @ rotation, restored @ rotation, members + _ROTATED
    scale = float(store.scales.used[0, head, token, channel // BLOCK])
    codes = torch.arange(-8, 8) if store.bits == 4 else torch.arange(-127, 128)
    return _group(members, exact[block], restored[block], (scale * codes).sort().values, store.bits)


def _float_group(
    stored: Stored, layer: FusedLayer | StockFp8Layer, kind: int, head: int, token: int
) -> Group:
    if isinstance(layer, FusedLayer):
        dtype, scale = layer.storage_dtype, 1.0 if layer.scales is None else float(layer.scales[kind, head])
    else:  # transformers gives the layer's largest number the largest code
        dtype = torch.float8_e4m3fn
        scale = stored.largest[kind] / torch.finfo(dtype).max
    exact, restored = stored.exact[kind][head, token], stored.restored[kind][head, token]
    levels = torch.arange(256, dtype=torch.uint8).view(dtype).float() * scale
    levels = levels[(levels >= restored.min() - 1e-2 * restored.min().abs())]
    levels = levels[(levels <= restored.max() + 1e-2 * restored.max().abs())]
    members = f"all channels of token {token + stored.start:,}, on a grid of floats that all tokens share"
    return _group(members, exact, restored, levels.unique(), 8)


def _span(noun: str, numbers: Tensor) -> str:
    distinct = numbers.unique().tolist()
    if len(distinct) == 1:
        return f"{noun} {distinct[0]:,}"
    if len(distinct) == distinct[-1] - distinct[0] + 1:
        return f"{noun}s {distinct[0]:,} to {distinct[-1]:,}"
    return f"{len(distinct):,} scattered {noun}s"


def _group(members: str, exact: Tensor, restored: Tensor, levels: Tensor, bits: int) -> Group:
    if len(exact) > MOST_MEMBERS:
        members += f" ({MOST_MEMBERS} of its {len(exact):,} numbers, evenly by size)"
        sample = exact.argsort()[torch.linspace(0, len(exact) - 1, MOST_MEMBERS).long()]
        exact, restored = exact[sample], restored[sample]
    return Group(
        members=members,
        exact=rounded(exact, 6),
        stored=rounded(restored, 6),
        levels=rounded(levels, 6),
        bits=bits,
    )


def rounded(numbers: Tensor, digits: int) -> list[float]:
    """To significant digits, which keeps a saved run small."""
    return [float(f"{number:.{digits}g}") for number in numbers.tolist()]
