"""Attention on rows that are codes (`layout.Coding`), and rounding a new token into one.

`side` is a job's keys or values. A `token` counts through the batch, the heads and their capacity.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from kvlens.kernels.attention.jobs import DECODED_TOKENS
from kvlens.kernels.emitting import for_every_case, loop, offset
from kvlens.kernels.jit import helper
from kvlens.kernels.layout import FITTED_LEVELS, MIN_MAX, SPAN
from kvlens.kernels.narrowing import load_float, store_float
from kvlens.kernels.products import FLOAT32, dot_rows, mix_rows
from kvlens.kernels.simd import I32, I64, LANES, Emitter, floats, load, octets, splat, store


def _emit_unpack(builder: ir.IRBuilder, bits: int, _: int, *arguments: ir.Value) -> None:
    """Each `bits` bytes become eight floats."""
    _, _, packed, rows, columns, out, _ = arguments
    emit, four = Emitter(builder, 8), Emitter(builder, 4)
    with loop(builder, I64(0), builder.mul(rows, columns), 8) as code:
        address = offset(builder, packed, (builder.lshr(code, I64(3)), bits))
        word = builder.load(builder.inttoptr(address, ir.IntType(8 * bits).as_pointer()), align=1)
        word = word if bits == 8 else builder.zext(word, I64)
        low, high = (four.splat(builder.trunc(builder.lshr(word, I64(at)), I32)) for at in (0, 4 * bits))
        shifts = ir.Constant(emit.vector(I32), [lane % 4 * bits for lane in range(8)])
        codes = builder.lshr(emit.shuffle(low, high, range(8)), shifts)
        codes = builder.and_(codes, emit.constant(2**bits - 1, I32))
        emit.store(offset(builder, out, (code, 4)), builder.sitofp(codes, emit.floats))


_unpack = for_every_case(_emit_unpack, (2, 3, 4, 5, 6, 8), 1)


@helper
def _decode(side: Any, token: int, count: int, out: int) -> None:
    """out [count, dim], still rotated."""
    _unpack(side.bits, 1, 0, 0, side.rows + token * side.row_bytes, count, side.dim, out, 0)
    if side.levels:
        numbers, levels = floats(out), floats(side.levels)
        for i in range(count * side.dim):
            numbers[i] = levels[np.int32(numbers[i])]
    lowest, run = splat(side.lowest_level), side.dim // side.runs
    for index in range(token * side.runs, (token + count) * side.runs):
        scale = splat(load_float(side.scale_format, side.scales, index))
        zero = splat(load_float(side.scale_format, side.zeros, index) if side.zeros else np.float32(0))
        for at in range(out, out + 4 * run, 4 * LANES):
            store(at, (load(at) + lowest) * scale + zero)
        out += 4 * run


@helper
def _rotated(side: Any, vectors: int, count: int, out: int) -> int:
    if not side.rotation:
        return vectors
    for at in range(out, out + 4 * count * side.dim, 4 * LANES):
        store(at, splat(0.0))
    mix_rows(FLOAT32, count, vectors, side.dim, side.rotation, side.dim, side.dim, out, side.dim)
    return out


@helper
def score_coded(side: Any, share: int, query: int, token: int, count: int, scores: int) -> None:
    """The queries are rotated as the keys were, which leaves their products as they are."""
    query, decoded = _rotated(side, query, share, scores + 4 * share * SPAN), scores + 12 * share * SPAN
    for done in range(0, count, DECODED_TOKENS):
        some = min(DECODED_TOKENS, count - done)
        _decode(side, token + done, some, decoded)
        dot_rows(FLOAT32, share, query, decoded, some, side.dim, scores + 4 * done, SPAN)


@helper
def mix_coded(side: Any, share: int, weights: int, token: int, count: int, out: int, stride: int) -> None:
    sums, decoded = weights + 4 * share * SPAN, weights + 12 * share * SPAN
    for done in range(0, count, DECODED_TOKENS):
        some = min(DECODED_TOKENS, count - done)
        _decode(side, token + done, some, decoded)
        mix_rows(FLOAT32, share, weights + 4 * done, SPAN, decoded, some, side.dim, out, stride)
    if side.rotation:  # rotating is linear, so it is undone once, on the sum
        for g in range(share):
            for c in range(0, side.dim, LANES):
                store(sums + 4 * (g * side.dim + c), load(out + 4 * (g * stride + c)))
        dot_rows(FLOAT32, share, sums, side.rotation, side.dim, side.dim, out, stride)


@helper
def append_coded(side: Any, new: int, token: int, scratch: int) -> None:
    x, codes, run = _rotated(side, new, 1, scratch), scratch + 4 * SPAN, side.dim // side.runs
    for index in range(side.runs):
        scale, zero = _round(side, floats(x + 4 * index * run), run, octets(codes + index * run))
        store_float(side.scale_format, side.scales, token * side.runs + index, scale)
        if side.zeros:
            store_float(side.scale_format, side.zeros, token * side.runs + index, zero)
    packed = octets(side.rows + token * side.row_bytes)
    for first in range(side.dim // 8):
        word = 0
        for i in range(8):
            word |= np.int64(octets(codes)[8 * first + i]) << (i * side.bits)
        for part in range(side.bits):
            packed[first * side.bits + part] = word >> (8 * part)


@helper
def _round(side: Any, x: Any, count: int, codes: Any) -> tuple[Any, Any]:
    """One run's scale and zero, by the rules in caches/llamacpp.py, in float32 as there."""
    low = high = extreme = x[0]
    for i in range(count):
        low, high, extreme = min(low, x[i]), max(high, x[i]), x[i] if abs(x[i]) > abs(extreme) else extreme
    top, middle, half = np.float32((1 << side.bits) - 1), np.float32(1 << (side.bits - 1)), np.float32(0.5)
    if side.rule == FITTED_LEVELS:
        levels, product, square = floats(side.levels), np.float32(0), np.float32(0)
        inverse = _reciprocal(extreme / levels[0])
        for i in range(count):
            code = 0
            while code < top and x[i] * inverse >= (levels[code] + levels[code + 1]) * half:
                code += 1
            codes[i], weighted = code, x[i] * x[i] * levels[code]
            product, square = product + weighted * x[i], square + weighted * levels[code]
        return (product / square if square else square), low
    if side.rule == MIN_MAX:
        scale = (high - low) / top
        for i in range(count):
            codes[i] = np.int32(min((x[i] - low) * _reciprocal(scale) + half, top))
    elif side.bits == 8:
        scale = abs(extreme) / np.float32(127)
        for i in range(count):
            scaled = x[i] * _reciprocal(scale)
            codes[i] = np.int32(scaled + scaled) - np.int32(scaled) + 128  # a half rounds away from zero
    else:
        scale = extreme / -middle
        for i in range(count):
            codes[i] = np.int32(min(x[i] * _reciprocal(scale) + (middle + half), top))
    return scale, low


@helper
def _reciprocal(scale: Any) -> Any:
    inverse = np.float32(1) / scale
    return inverse if np.isfinite(inverse) else np.float32(0)
