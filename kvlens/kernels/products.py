"""The two matrix products that all CPU kernels are made of, straight on stored numbers.

    dot_rows:  out[v, r]  = sum over c of vectors[v, c] * matrix[r, c]
    mix_rows:  out[v, c] += sum over r of weights[v, r] * matrix[r, c]

A stored number is widened in a register and used for several vectors there; no float32 copy of
the matrix exists. The loops are written out for each format and count of vectors by the Python below.
"""

from collections.abc import Iterator
from functools import cache, partial

import torch
from llvmlite import ir
from numba.core import cgutils

from kvlens.kernels.emitting import for_every_case, loop, offset
from kvlens.kernels.jit import routine
from kvlens.kernels.simd import I8, I16, I32, I64, LANES, MANY_REGISTERS, Emitter

# Formats. Packed integer codes go by their width in bits.
CODE_FORMATS = (1, 2, 3, 4, 5, 8)
FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2 = range(10, 15)
FORMAT_OF = {
    torch.float32: FLOAT32,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
}
_BYTES = {form: dtype.itemsize for dtype, form in FORMAT_OF.items()}
MOST_DOTTED, MOST_MIXED = 6, 4  # vectors at once
PREFETCH_BYTES = 2048


def _load_floats(emit: Emitter, form: int, address: ir.Value) -> ir.Value:
    builder = emit.builder
    if form == FLOAT32:
        return emit.load(address)
    if form == FLOAT16:
        return emit.widen_half(emit.load(address, I16))
    if form == BFLOAT16:  # the top half of a float32
        bits = builder.zext(emit.load(address, I16), emit.vector(I32))
        return builder.bitcast(builder.shl(bits, emit.constant(16, I32)), emit.floats)
    bits = builder.sext(emit.load(address, I8), emit.vector(I16))
    if form == E5M2:  # the top half of a float16
        return emit.widen_half(builder.shl(bits, emit.constant(8, I16)))
    # E4M3 read as a float16 with one more exponent bit is 256 times too small.
    bits = builder.and_(builder.shl(bits, emit.constant(7, I16)), emit.constant(~0x4000, I16))
    return builder.fmul(emit.widen_half(bits), emit.constant(256.0))


def _load_row(emit: Emitter, form: int, first: ir.Value, stride: ir.Value, row: int) -> ir.Value:
    return _load_floats(emit, form, offset(emit.builder, first, (row, stride, _BYTES[form])))


def _load_codes(emit: Emitter, bits: int, address: ir.Value, columns: ir.Value) -> Iterator[ir.Value]:
    """The eight rows that `bitpack.pack` put into `bits` rows of bytes."""
    builder = emit.builder
    parts = [
        builder.zext(emit.load(offset(builder, address, (columns, i)), I8), emit.vector(I32))
        for i in range(bits)
    ]
    for row in range(8):
        part, shift = divmod(row * bits, 8)
        code = builder.lshr(parts[part], emit.constant(shift, I32))
        if shift + bits > 8:
            code = builder.or_(code, builder.shl(parts[part + 1], emit.constant(8 - shift, I32)))
        yield builder.sitofp(builder.and_(code, emit.constant(2**bits - 1, I32)), emit.floats)


def _add_product(emit: Emitter, accumulator: ir.Value, left: ir.Value, right: ir.Value) -> None:
    emit.builder.store(emit.multiply_add(left, right, emit.builder.load(accumulator)), accumulator)


def _emit_dot_rows(builder: ir.IRBuilder, form: int, count: int, *arguments: ir.Value) -> None:
    vectors, vector_stride, matrix, rows, columns, out, out_stride = arguments
    # Each sum has a register, and the same order whatever `count` is: a row never depends on its batch.
    emit, size = Emitter(builder, LANES if MANY_REGISTERS else LANES // 2), _BYTES[form]
    together = 4 if count <= 3 or MANY_REGISTERS else 2  # independent sums hide the latency of each addition
    bulk = builder.and_(rows, I64(-together))
    for start, stop, step in ((I64(0), bulk, together), (bulk, rows, 1)):
        with loop(builder, start, stop, step) as row:
            sums = {
                (r, v): cgutils.alloca_once_value(builder, emit.constant(0.0))
                for r in range(step)
                for v in range(count)
            }
            tile = offset(builder, matrix, (row, columns, size))
            ahead = offset(builder, tile, (columns, step * size), (PREFETCH_BYTES,))
            with loop(builder, I64(0), columns, LANES) as first:
                for line in range(0, step * size * LANES, 64):
                    emit.prefetch(offset(builder, ahead, (first, step * size), (line,)))
                for column in (offset(builder, first, (lane,)) for lane in range(0, LANES, emit.lanes)):
                    # Whichever are fewer stay in registers, so that the sums need not spill.
                    stored = cache(
                        partial(_load_row, emit, form, offset(builder, tile, (column, size)), columns)
                    )
                    given = cache(
                        partial(
                            _load_row, emit, FLOAT32, offset(builder, vectors, (column, 4)), vector_stride
                        )
                    )
                    for r, v in sorted(sums, key=lambda place: place if count < step else place[::-1]):
                        _add_product(emit, sums[r, v], stored(r), given(v))
            for (r, v), accumulator in sums.items():
                target = offset(builder, out, (v, out_stride, 4), (row, 4), (r, 4))
                emit.store(target, emit.total(builder.load(accumulator)))


def _emit_mix_rows(builder: ir.IRBuilder, form: int, count: int, *arguments: ir.Value) -> None:
    weights, weight_stride, matrix, rows, columns, out, out_stride = arguments
    packed = form in CODE_FORMATS
    # Two vectors' width hides the latency of each addition, but halves the speed if the sums spill.
    is_wide = MANY_REGISTERS or count == 1 or not packed
    bulk = builder.and_(columns, I64(-2 * LANES)) if is_wide else I64(0)
    for start, stop, lanes in ((I64(0), bulk, 2 * LANES), (bulk, columns, LANES)):
        emit = Emitter(builder, lanes)
        with loop(builder, start, stop, lanes) as column:
            targets = [offset(builder, out, (v, out_stride, 4), (column, 4)) for v in range(count)]
            sums = [cgutils.alloca_once_value(builder, emit.load(target)) for target in targets]
            with loop(builder, I64(0), rows, 8 if packed else 1) as row:
                if packed:
                    address = offset(builder, matrix, (builder.lshr(row, I64(3)), form, columns), (column,))
                    stored_rows = _load_codes(emit, form, address, columns)
                else:
                    address = offset(builder, matrix, (row, columns, _BYTES[form]), (column, _BYTES[form]))
                    stored_rows = iter([_load_floats(emit, form, address)])
                emit.prefetch(offset(builder, address, (2 * PREFETCH_BYTES,)))
                for r, stored in enumerate(stored_rows):
                    for v in range(count):
                        weight = emit.load_scalar(
                            offset(builder, weights, (v, weight_stride, 4), (row, 4), (r, 4))
                        )
                        _add_product(emit, sums[v], stored, emit.splat(weight))
            for target, accumulator in zip(targets, sums, strict=True):
                emit.store(target, builder.load(accumulator))


_dot_rows = for_every_case(_emit_dot_rows, tuple(_BYTES), MOST_DOTTED)
_mix_rows = for_every_case(_emit_mix_rows, (*CODE_FORMATS, *_BYTES), MOST_MIXED)


@routine(f"void({'int64,' * 8})")
def dot_rows(
    form: int, count: int, vectors: int, matrix: int, rows: int, columns: int, out: int, out_stride: int
) -> None:
    """vectors [count, columns], with `columns` a multiple of 16. Strides count floats."""
    for v in range(0, count, MOST_DOTTED):
        some = min(MOST_DOTTED, count - v)
        _dot_rows(
            form,
            some,
            vectors + 4 * v * columns,
            columns,
            matrix,
            rows,
            columns,
            out + 4 * v * out_stride,
            out_stride,
        )


@routine(f"void({'int64,' * 9})")
def mix_rows(
    form: int,
    count: int,
    weights: int,
    stride: int,
    matrix: int,
    rows: int,
    columns: int,
    out: int,
    out_stride: int,
) -> None:
    """`columns` is a multiple of 16, and for packed codes `rows` is a multiple of 8."""
    for v in range(0, count, MOST_MIXED):
        some = min(MOST_MIXED, count - v)
        _mix_rows(
            form,
            some,
            weights + 4 * v * stride,
            stride,
            matrix,
            rows,
            columns,
            out + 4 * v * out_stride,
            out_stride,
        )
