"""Storing new tokens as rows, in one launch: `quantize.saturate` and the copy, for keys and values."""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from kvlens.kernels.gpu.codes import padded
from kvlens.kernels.gpu.splits import E4M3, FLOAT16

_CHANGING = """keys values key_batch_stride key_head_stride value_batch_stride value_head_stride
    has_scales capacity index""".split()  # noqa: SIM905


@triton.jit
def saturate(x, LARGEST: tl.constexpr):
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # a NaN stays one


@triton.jit
def _to_byte(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    """float32 to the nearest 8-bit float, ties to even. By hand, since sm_80 cannot convert to E4M3."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA)
    # Added to a number whose last bit is worth the smallest subnormal, x is rounded to a count of them.
    subnormal = (tl.abs(x) + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 127
    byte = tl.where(x != x, 127, tl.where(tl.abs(x) < 2.0 ** (1 - BIAS), subnormal, normal))
    return (byte | (x.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.int8)


@triton.jit
def _store_row(target, source, scale, has_scales, DIM: tl.constexpr, FORMAT: tl.constexpr):
    channels = tl.arange(0, padded(DIM))
    row = tl.load(source + channels, channels < DIM, 0).to(tl.float32)
    row = tl.div_rn(row, tl.load(scale, has_scales != 0, 1.0))
    if FORMAT == FLOAT16:
        stored = saturate(row, 65504.0).to(tl.float16)
    elif FORMAT == E4M3:
        stored = _to_byte(saturate(row, 448.0), 3, 7)
    else:
        stored = _to_byte(saturate(row, 57344.0), 2, 15)
    tl.store(target + channels, stored, channels < DIM)


@triton.jit(do_not_specialize=_CHANGING)
def append_token(
    key_rows, value_rows, keys, values, scales,
    key_batch_stride, key_head_stride, value_batch_stride, value_head_stride, has_scales, capacity, index,
    DIM: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """The grid is (batch, kv_heads)."""
    row, head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    target = ((row * kv_heads + head) * capacity + index) * DIM
    keys += row * key_batch_stride + head * key_head_stride
    values += row * value_batch_stride + head * value_head_stride
    _store_row(key_rows + target, keys, scales + head, has_scales, DIM, FORMAT)
    _store_row(value_rows + target, values, scales + kv_heads + head, has_scales, DIM, FORMAT)
