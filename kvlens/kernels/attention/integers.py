"""`mix_rows` on codes of up to 5 bits, in integers: out[v, c] = sum over r of weights[v, r] * codes[r, c].

Widening each code to a float costs more than reading it. Here the weights are rounded to 16 bits instead,
and one instruction multiplies 16 or 32 codes. Weights of 8 bits would be faster, but their rounding
would show beside that of the codes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kvlens.kernels.emitting import for_every_case, loop, offset
from kvlens.kernels.jit import helper, routine
from kvlens.kernels.layout import SPAN
from kvlens.kernels.products import MOST_MIXED, PREFETCH_BYTES
from kvlens.kernels.simd import (
    HAS_VNNI,
    I16,
    I32,
    I64,
    LANES,
    MANY_REGISTERS,
    Emitter,
    floats,
    largest,
    load,
    magnitude,
    maximum,
    nearest,
    splat,
    store_pairs,
    total,
)

WIDEST = 4  # bits; the first tier of keys has one more
LARGEST_WEIGHT = 32767
# One vector's rounded weights: SPAN int16, then two floats, the size of their unit and a term to add.
WEIGHTS_BYTES, _UNIT_AT = 4 * SPAN, 2 * SPAN


@helper
def round_weights(weights: int, rows: int, bits: int, added: Any, out: int) -> None:
    """The products will have the vector `added`, summed, added to them."""
    peak = splat(1e-30)
    for row in range(0, rows, LANES):
        peak = maximum(magnitude(load(weights + 4 * row)), peak)
    top, lost = largest(peak), splat(0.0)
    unit, units = top * np.float32(1 / LARGEST_WEIGHT), splat(np.float32(LARGEST_WEIGHT) / top)
    for row in range(0, rows, LANES):
        exact = load(weights + 4 * row) * units
        store_pairs(out + 2 * row, exact)
        lost = lost + (exact - nearest(exact))
    middle = np.float32((1 << bits) - 1) * np.float32(0.5)  # what rounding took is given back for this code
    floats(out + _UNIT_AT)[0], floats(out + _UNIT_AT)[1] = unit, total(added + lost * splat(unit * middle))


def _code_pairs(emit: Emitter, parts: list[ir.Value], bits: int, row: int) -> tuple[ir.Value, ir.Value]:
    """Rows `row` and `row + 8` side by side as int16: the even columns plus 256 times the odd, and the odd.

    Taking the odd ones out once, from the sums, is cheaper. Those wrap around, and the difference is exact.
    """
    builder, (part, shift) = emit.builder, divmod(row * bits, 8)

    def field(source: ir.Value, down: int, mask: int) -> ir.Value:
        moved = (builder.lshr if down >= 0 else builder.shl)(source, emit.constant(abs(down), I16))
        return builder.and_(moved, emit.constant(mask * 0x101, I16))

    here = min(bits, 8 - shift)
    both = field(parts[part], shift, 2**here - 1)
    if here < bits:
        both = builder.or_(both, field(parts[part + 1], -here, 2**bits - 2**here))
    return both, builder.lshr(both, emit.constant(8, I16))


def _pair_groups(span: int) -> list[list[int]]:
    """Which pairs of columns share a vector. Of 32 or 64, those that x86 interleaves in one instruction."""
    if span == LANES:
        return [[*range(8)]]
    return [[pair for pair in range(span // 2) if pair // 4 % 2 == upper] for upper in (0, 1)]


def _side_by_side(emit: Emitter, upper: ir.Value, lower: ir.Value, group: list[int]) -> ir.Value:
    """Those pairs of bytes of two rows, in turns."""
    return emit.shuffle(upper, lower, (at + row for at in group for row in (0, upper.type.count)))


def _emit_mix_codes(builder: ir.IRBuilder, bits: int, count: int, *arguments: ir.Value) -> None:
    matrix, rows, columns = arguments[2:5]
    # The first strip touches every line of the matrix, so what is prefetched lies beyond it.
    beyond = offset(builder, matrix, (builder.lshr(rows, I64(3)), bits, columns), (PREFETCH_BYTES,))
    ahead = cgutils.alloca_once_value(builder, beyond)
    bulk, span = I64(0), (4 if HAS_VNNI else 2) * LANES
    if count <= (MOST_MIXED if MANY_REGISTERS else 2):  # else a wide strip's sums would spill
        bulk = builder.and_(columns, I64(-span))
        with loop(builder, I64(0), bulk, span) as column:
            _emit_strip(builder, bits, count, column, span, ahead, *arguments)
    with loop(builder, bulk, columns, LANES) as column:
        _emit_strip(builder, bits, count, column, LANES, ahead, *arguments)


def _emit_strip(
    builder: ir.IRBuilder,
    bits: int,
    count: int,
    column: ir.Value,
    span: int,
    ahead: ir.Value,
    *arguments: ir.Value,
) -> None:
    """`span` columns, down all rows. `ahead` points to the address to prefetch next."""
    weights, tier, matrix, rows, columns, out, out_stride = arguments
    codes, first_weight, groups = builder.add(matrix, column), weights, _pair_groups(span)
    emit, half, strip = (Emitter(builder, lanes) for lanes in (2 * len(groups[0]), len(groups[0]), span // 2))
    # [vector][the two of `_code_pairs`, for each group]
    sums = [
        [cgutils.alloca_once_value(builder, half.constant(0, I32)) for _ in range(2 * len(groups))]
        for _ in range(count)
    ]
    for width, height in ((bits + 1, tier), (bits, offset(builder, rows, (tier, -2))), (bits - 1, tier)):
        with loop(builder, I64(0), height, 16) as row:
            for line in range(0, 2 * span * width, 64):
                emit.prefetch(offset(builder, builder.load(ahead), (line,)))
            builder.store(offset(builder, builder.load(ahead), (2 * span * width,)), ahead)
            start = offset(builder, codes, (builder.lshr(row, I64(3)), width, columns))
            loaded = [strip.load(offset(builder, start, (i, columns)), I16) for i in range(2 * width)]
            parts = [
                [_side_by_side(emit, loaded[i], loaded[i + width], group) for i in range(width)]
                for group in groups
            ]
            for r in range(8):
                pairs = [pair for some in parts for pair in _code_pairs(emit, some, width, r)]
                for v in range(count):
                    at = offset(builder, first_weight, (v * WEIGHTS_BYTES + 4 * r,), (row, 2))
                    two = builder.load(builder.inttoptr(at, I32.as_pointer()))
                    both = builder.bitcast(half.splat(two), emit.vector(I16))
                    for accumulator, pair in zip(sums[v], pairs, strict=True):
                        builder.store(emit.add_pairs(builder.load(accumulator), pair, both), accumulator)
        codes = offset(builder, codes, (builder.lshr(height, I64(3)), width, columns))
        first_weight = offset(builder, first_weight, (height, 2))
    held = [2 * pair + odd for group in groups for odd in (0, 1) for pair in group]  # the sums' columns
    whole = Emitter(builder, span)
    for v in range(count):
        own = [builder.load(accumulator) for accumulator in sums[v]]
        joined = [
            emit.shuffle(builder.sub(both, builder.shl(odd, half.constant(8, I32))), odd, range(emit.lanes))
            for both, odd in zip(own[::2], own[1::2], strict=True)
        ]
        ordered = emit.shuffle(joined[0], joined[-1], map(held.index, range(span)))
        unit, added = (
            whole.splat(emit.load_scalar(offset(builder, weights, (v * WEIGHTS_BYTES + _UNIT_AT + at,))))
            for at in (0, 4)
        )
        target = offset(builder, out, (v, out_stride, 4), (column, 4))
        emit.store(target, whole.multiply_add(builder.sitofp(ordered, whole.floats), unit, added))


_mix_codes = for_every_case(_emit_mix_codes, tuple(range(2, WIDEST + 1)), MOST_MIXED)


@routine(f"void({'int64,' * 9})")
def mix_codes(
    bits: int, count: int, weights: int, tier: int, codes: int, rows: int, columns: int, out: int, stride: int
) -> None:
    """The first `tier` rows have a bit more, and the last a bit less. All sizes are multiples of 16."""
    for v in range(0, count, MOST_MIXED):
        some, target = min(MOST_MIXED, count - v), out + 4 * v * stride
        _mix_codes(bits, some, weights + v * WEIGHTS_BYTES, tier, codes, rows, columns, target, stride)
