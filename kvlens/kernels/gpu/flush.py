"""Rows to blocks in one launch. The steps are those of `kernels.quantize`, which takes hundreds."""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from kvlens.kernels import quantize
from kvlens.kernels.gpu.append import saturate
from kvlens.kernels.gpu.codes import padded

HALF_MAX = tl.constexpr(quantize.HALF_MAX)
SMALLEST_SCALE = tl.constexpr(quantize.SMALLEST_SCALE)
STEP = tl.constexpr(16)  # tokens or channels at a time; it divides every group and head size

_CHANGING = ["counted", "has_counted", "kv_heads", "capacity", "position", "key_bits", "value_bits", "refits"]


@triton.jit
def _total(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _nearest_codes(x, scale, zero, levels):
    steps = tl.minimum(tl.maximum(tl.div_rn(x - zero, scale), 0.0), levels)
    return steps + 8388608.0 - 8388608.0  # at 2**23 a float32 has no fraction left


@triton.jit
def _quantize(x, counted, levels, refits, scales, zeros):
    """Codes for x [STEP, n]. Each row's grid is stored at `scales` and `zeros`."""
    zero = tl.min(tl.where(counted, x, HALF_MAX), 1, keep_dims=True)
    high = tl.max(tl.where(counted, x, -HALF_MAX), 1, keep_dims=True)
    scale = tl.maximum(tl.div_rn(high - zero, levels), SMALLEST_SCALE)
    share = _shares(counted)
    mean = _total(x * share)
    for _ in range(refits):
        codes = _nearest_codes(x, scale, zero, levels)
        mean_code = _total(codes * share)
        weighted = (codes - mean_code) * share
        slope = _total(weighted * (x - mean)) / tl.maximum(_total(weighted * (codes - mean_code)), 1e-6)
        scale = tl.maximum(slope, SMALLEST_SCALE)
        zero = mean - scale * mean_code
    scale, zero = saturate(scale, HALF_MAX).to(tl.float16), saturate(zero, HALF_MAX).to(tl.float16)
    tl.store(scales, scale)
    tl.store(zeros, zero)
    return _nearest_codes(x, scale.to(tl.float32), zero.to(tl.float32), levels)


@triton.jit
def _shares(counted):
    ones = counted.to(tl.float32)
    return tl.div_rn(ones, tl.maximum(_total(ones), 1.0))


@triton.jit
def _store_packed(targets, inside, codes, bits, STRIDE: tl.constexpr):
    """codes [rows, columns]. `bits` and the first bytes' `targets` are given for every 8 rows."""
    octets = codes.to(tl.int32).to(tl.int64).reshape(codes.shape[0] // 8, 8, codes.shape[1])
    words = tl.sum(octets << (tl.arange(0, 8)[None, :, None] * bits[:, :, None]).to(tl.int64), 1)
    for byte in range(8):
        tl.store(targets + byte * STRIDE, (words >> (8 * byte)).to(tl.uint8), inside & (byte < bits))


@triton.jit
def _is_counted(counted, has_counted, tokens):
    return tl.load(counted + tokens, has_counted + 0 * tokens != 0, 1) != 0


@triton.jit
def _rank_channels(keys, counted, DIM: tl.constexpr, GROUP: tl.constexpr):
    """Each channel's row [1, channels]: the widest spread first."""
    channels, share = tl.arange(0, padded(DIM))[None, :], _shares(counted)
    spreads = tl.full([1, padded(DIM)], 0, tl.int32)
    for first in range(0, DIM, STEP):
        some = first + tl.arange(0, STEP)[:, None]
        x = tl.load(keys + tl.arange(0, GROUP)[None, :] * DIM + some).to(tl.float32)
        x -= _total(x * share)
        # Compared by their bits, so that even with a NaN every channel gets a row of its own.
        variance = _total(x * x * share).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        spreads += tl.sum(tl.where(some == channels, variance, 0), 0, keep_dims=True)
    ranks = tl.full([1, padded(DIM)], 0, tl.int32)
    for first in range(0, DIM, STEP):
        some = first + tl.arange(0, STEP)[:, None]
        theirs = _total(tl.where(some == channels, spreads, 0))
        ahead = (theirs > spreads) | ((theirs == spreads) & (some < channels))
        ranks += tl.sum(ahead.to(tl.int32), 0, keep_dims=True)
    return ranks


@triton.jit
def _keys_by_channel(
    keys,
    counted,
    codes,
    grid,
    order,
    bits,
    refits,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    TIER: tl.constexpr,
):
    tokens = tl.arange(0, GROUP)[None, :]
    if TIER > 0:
        ranks = _rank_channels(keys, counted, DIM, GROUP)
    for first in range(0, DIM, STEP):
        rows = first + tl.arange(0, STEP)[:, None]
        channels = rows
        if TIER > 0:
            channels = _total(tl.where(ranks == rows, tl.arange(0, padded(DIM))[None, :], 0))
            tl.store(order + rows, channels.to(tl.uint8))
        x = tl.load(keys + tokens * DIM + channels).to(tl.float32)
        levels = ((1 << _tier_bits(rows, bits, DIM, TIER)) - 1).to(tl.float32)
        coded = _quantize(x, counted, levels, refits, grid + rows, grid + DIM + rows)
        tops = first + 8 * tl.arange(0, STEP // 8)[:, None]
        byte_rows = (tops * bits + tl.minimum(tops, TIER) - tl.maximum(tops - (DIM - TIER), 0)) // 8
        targets = codes + byte_rows * GROUP + tokens
        _store_packed(targets, tokens < GROUP, coded, _tier_bits(tops, bits, DIM, TIER), GROUP)


@triton.jit
def _tier_bits(rows, bits, DIM: tl.constexpr, TIER: tl.constexpr):
    return bits + (rows < TIER).to(tl.int32) - (rows >= DIM - TIER).to(tl.int32)


@triton.jit
def _by_token(
    states, counted, has_counted, codes, grid, rotation, bits, refits,
    DIM: tl.constexpr, GROUP: tl.constexpr, ROTATED: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    channels, levels = tl.arange(0, padded(DIM))[None, :], ((1 << bits) - 1).to(tl.float32)
    for first in range(0, GROUP, STEP):
        tokens = first + tl.arange(0, STEP)[:, None]
        if ROTATED:
            # A Hadamard matrix is one number times 1, 0 or -1, so float16 products are exact.
            x = tl.full([STEP, padded(DIM)], 0, tl.float32)
            for start in range(0, DIM, STEP):
                some = start + tl.arange(0, STEP)
                entries = tl.load(rotation + some[:, None] * DIM + channels, channels < DIM, 0)
                signs = (entries > 0).to(tl.float32) - (entries < 0).to(tl.float32)
                x = tl.dot(tl.load(states + tokens * DIM + some[None, :]), signs.to(tl.float16), x)
            x = saturate(x * tl.load(rotation), HALF_MAX)
        else:
            x = tl.load(states + tokens * DIM + channels, channels < DIM, 0).to(tl.float32)
        shaping = _is_counted(counted, has_counted, tokens) & (channels < DIM)
        coded = _quantize(x, shaping, levels, refits, grid + tokens, grid + GROUP + tokens)
        if TRANSPOSED:
            octets = tl.arange(0, padded(DIM) // 8)[:, None]
            targets = codes + octets * bits * GROUP + first + tl.arange(0, STEP)[None, :]
            _store_packed(targets, octets < DIM // 8, coded.T, bits + 0 * octets, GROUP)
        else:
            octets = first // 8 + tl.arange(0, STEP // 8)[:, None]
            _store_packed(
                codes + octets * bits * DIM + channels, channels < DIM, coded, bits + 0 * octets, DIM
            )


@triton.jit(do_not_specialize=_CHANGING)
def quantize_blocks(
    keys, values, counted, rotation, key_codes, key_grids, value_codes, value_grids, spans, key_order,
    has_counted, kv_heads, capacity, position, key_bits, value_bits, refits,
    DIM: tl.constexpr, GROUP: tl.constexpr, TIER: tl.constexpr,
    PER_CHANNEL: tl.constexpr, ROTATED: tl.constexpr,
):  # fmt: skip
    """The grid is (batch * kv_heads, blocks, keys or values). `capacity` is that of the rows."""
    stream, index, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    block, rows = stream * blocks + index, (stream * capacity + index * GROUP) * DIM
    counted += (stream // kv_heads * blocks + index) * GROUP
    if tl.program_id(2) == 0:
        codes = key_codes + block * key_bits * (DIM * GROUP // 8)
        if PER_CHANNEL:
            _keys_by_channel(
                keys + rows, _is_counted(counted, has_counted, tl.arange(0, GROUP)[None, :]), codes,
                key_grids + block * (2 * DIM), key_order + block * DIM, key_bits, refits, DIM, GROUP, TIER,
            )  # fmt: skip
        else:
            _by_token(
                keys + rows, counted, has_counted, codes, key_grids + block * (2 * GROUP), rotation,
                key_bits, refits, DIM, GROUP, False, True,
            )  # fmt: skip
    else:
        _by_token(
            values + rows, counted, has_counted, value_codes + block * value_bits * (DIM * GROUP // 8),
            value_grids + block * (2 * GROUP), rotation, value_bits, refits, DIM, GROUP, ROTATED, False,
        )  # fmt: skip
        if stream == 0:
            tl.store(spans + 2 * index, position + index * GROUP)
            tl.store(spans + 2 * index + 1, GROUP)
