"""Keys and values to blocks of integer codes: x is stored as round((x - zero) / scale)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvlens.kernels.bitpack import pack
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.layout import key_tiers

HALF_MAX = torch.finfo(torch.float16).max
SMALLEST_SCALE = 2.0**-24  # float16's smallest step
REFITS = 2


@dataclass(frozen=True)
class Scheme:
    key_bits: int
    value_bits: int
    group: int
    keys_per_channel: bool
    mixed: bool
    rotate: bool
    refit: bool


class Coded(NamedTuple):
    """New blocks. `layout.Blocks` gives the shapes."""

    key_codes: Tensor
    key_grids: Tensor
    value_codes: Tensor
    value_grids: Tensor
    spans: Tensor
    key_order: Tensor | None


def quantize(x: Tensor, levels: Tensor | int, counted: Tensor, refit: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Codes from 0 to `levels`, with one scale and zero for each group along the last axis.

    Only elements where `counted` is true shape the grid.
    """
    low = torch.where(counted, x, HALF_MAX).amin(-1, keepdim=True)
    high = torch.where(counted, x, -HALF_MAX).amax(-1, keepdim=True)
    zero, scale = low, ((high - low) / levels).clamp_min(SMALLEST_SCALE)

    def nearest_codes() -> Tensor:
        return ((x - zero) / scale).round_().clamp_min_(0).clamp_max_(levels)

    # The range from minimum to maximum spends levels on rare extremes. Given the codes, the line
    # x = code * scale + zero that errs least is their least-squares fit.
    if refit:
        share = _shares(counted.expand_as(x))
        mean = _dot(x, share)
        for _ in range(REFITS):
            codes = nearest_codes()
            mean_code = _dot(codes, share)
            weighted = codes.sub_(mean_code) * share
            slope = _dot(weighted, x - mean) / _dot(weighted, codes).clamp_min(1e-6)
            scale = slope.clamp_min(SMALLEST_SCALE)
            zero = mean - scale * mean_code

    # The codes are chosen for the grid as it will be stored.
    scale, zero = to_half(scale).float(), to_half(zero).float()
    return nearest_codes(), scale.half(), zero.half()


def quantize_keys(
    keys: Tensor, counted: Tensor, bits: int, *, per_channel: bool, mixed: bool, refit: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """keys [batch, kv_heads, blocks, group, key_dim], counted [batch, 1, blocks, group].

    Returns the codes, the grids and the order of the channels.
    """
    if not per_channel:
        codes, scale, zero = quantize(keys, 2**bits - 1, counted[..., None], refit)
        return pack(codes.mT, bits), torch.cat([scale, zero], -1).mT, None

    # A few channels of the keys are far larger than the rest, in every token: give each its own grid.
    channels, counted = keys.mT.contiguous(), counted[..., None, :]
    order = None
    if mixed:
        share = _shares(counted)
        variance = _dot((channels - _dot(channels, share)).square(), share)
        order = variance.argsort(dim=-2, descending=True, stable=True)
        channels = channels.gather(-2, order.expand_as(channels))
    tiers = key_tiers(keys.shape[-1], bits, mixed)
    levels = torch.cat([keys.new_full((rows, 1), 2**width - 1) for rows, width in tiers])
    codes, scale, zero = quantize(channels, levels, counted, refit)
    parts = codes.split([rows for rows, _ in tiers], dim=-2)
    packed = torch.cat([pack(part, width) for part, (_, width) in zip(parts, tiers, strict=True)], dim=-2)
    return packed, torch.cat([scale, zero], -1).mT, None if order is None else order[..., 0].to(torch.uint8)


def quantize_values(
    values: Tensor, counted: Tensor, bits: int, *, rotation: Tensor | None, refit: bool
) -> tuple[Tensor, Tensor]:
    """values [batch, kv_heads, blocks, group, value_dim] -> codes, grids: one grid a token."""
    if rotation is not None:
        values = (values @ rotation).clamp_(-HALF_MAX, HALF_MAX)
    codes, scale, zero = quantize(values, 2**bits - 1, counted[..., None], refit)
    return pack(codes, bits), torch.cat([scale, zero], -1).mT


def quantize_blocks(
    keys: Tensor, values: Tensor, counted: Tensor | None, position: int, scheme: Scheme
) -> Coded:
    """keys and values [batch, kv_heads, tokens, dim], from `position` on, in whole blocks.

    `counted` [batch, tokens] marks the tokens that shape the grids; None stands for all.
    """
    (batch, _, tokens, value_dim), group, device = values.shape, scheme.group, values.device
    if counted is None:
        counted = torch.ones(batch, tokens, dtype=torch.bool, device=device)
    counted = counted.unflatten(1, (-1, group))[:, None]  # [batch, 1, blocks, group]
    keys, values = (states.float().unflatten(2, (-1, group)) for states in (keys, values))
    key_codes, key_grids, key_order = quantize_keys(
        keys,
        counted,
        scheme.key_bits,
        per_channel=scheme.keys_per_channel,
        mixed=scheme.mixed,
        refit=scheme.refit,
    )
    rotation = hadamard(value_dim, device) if scheme.rotate else None
    coded_values = quantize_values(values, counted, scheme.value_bits, rotation=rotation, refit=scheme.refit)
    return Coded(key_codes, key_grids, *coded_values, block_spans(position, tokens, group, device), key_order)


def block_spans(position: int, tokens: int, group: int, device: torch.device) -> Tensor:
    starts = torch.arange(position, position + tokens, group, dtype=torch.int32, device=device)
    return torch.stack([starts, torch.full_like(starts, group)], dim=1)[None, None]


def to_half(x: Tensor) -> Tensor:
    return saturate(x, torch.float16)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert, with what is too large held at the largest finite value."""
    largest = torch.finfo(dtype).max
    return x.float().clamp(-largest, largest).to(dtype)


def _shares(counted: Tensor) -> Tensor:
    return counted / counted.sum(-1, keepdim=True).clamp_min(1)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)
