"""Weighted sums of a block's packed rows, on tensor cores. Scores and output are both such a sum.

Unpacking is most of the work, and two things keep it near one instruction a code. Shifts and masks
act on 32-bit words, four columns at a time. And a code is never converted: its bits, read as a
float16, are the subnormal number code * 2**-24.

A program is one warp. Each of its threads loads just the bytes that the tensor core will ask it for,
so the sums come out with their columns in the order of `column_order`.
"""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from kvlens.kernels.gpu.hints import INTERPRETED

CODE_UNIT = tl.constexpr(2.0**24)  # what a sum must be multiplied by


@triton.constexpr_function
def padded(size):  # a warp covers 32 rows and 32 columns at least
    return max(32, 1 << (size - 1).bit_length())


@triton.jit
def column_order(COLUMNS: tl.constexpr):
    index = tl.arange(0, COLUMNS)
    return index % 8 * (COLUMNS // 8) + index // 8


@triton.jit
def load_rows(words, BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    """The `BITS` rows of bytes of every 8 rows of codes. A row of bytes is `STRIDE` words long."""
    OCTETS: tl.constexpr = padded(ROWS) // 8
    RUN: tl.constexpr = padded(COLUMNS) // 32
    # [32 rows, 8 threads across the columns, 4 threads down the rows, a thread's run of words]
    octet = tl.arange(0, OCTETS // 4)[:, None, None, None] * 4 + tl.arange(0, 4)[None, None, :, None]
    word = tl.arange(0, 8)[None, :, None, None] * RUN + tl.arange(0, RUN)[None, None, None, :]
    first = words + (octet * (BITS * STRIDE) + word)
    loaded = ()
    for byte in tl.static_range(BITS):
        if padded(ROWS) == ROWS and padded(COLUMNS) == COLUMNS:
            loaded += (tl.load(first + byte * STRIDE, eviction_policy="evict_first"),)
        else:
            inside = (octet < ROWS // 8) & (word < COLUMNS // 4)
            loaded += (tl.load(first + byte * STRIDE, inside, 0, eviction_policy="evict_first"),)
    return loaded


@triton.jit
def _pair(even, odd, BYTE: tl.constexpr, BITS: tl.constexpr):
    """One byte of each word, in the two halves of a word: a tensor core takes two rows at once."""
    if INTERPRETED:
        pair = (even >> (8 * BYTE) & 255) | ((odd >> (8 * BYTE) & 255) << 16)
    else:
        # The same in one instruction. Each hex digit picks a byte; 8 repeats the first byte's top bit.
        picks = tl.full(even.shape, 0x8480 + 0x0101 * BYTE, tl.uint32)
        pair = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [even, odd, picks], tl.uint32, is_pure=True, pack=1
        )
        if BITS == 8:
            pair &= 0x00FF00FF
    return pair


@triton.jit
def add_weighted_rows(sums, loaded, weights):
    """sums [columns, heads] + codes.T @ weights [rows, heads]."""
    BITS: tl.constexpr = len(loaded)
    ROWS: tl.constexpr = weights.shape[0]
    HEADS: tl.constexpr = weights.shape[1]
    COLUMNS: tl.constexpr = sums.shape[0]
    rows = ()  # each of the 8 rows, with a code in each byte
    for row in tl.static_range(8):
        shifted = loaded[row * BITS // 8] >> (row * BITS % 8)
        if row * BITS % 8 + BITS > 8:
            rest = loaded[row * BITS // 8 + 1] << (8 - row * BITS % 8)
            shifted = rest ^ ((rest ^ shifted) & ((255 >> (row * BITS % 8)) * 0x01010101))
        rows += (shifted & (((1 << BITS) - 1) * 0x01010101),)
    even = tl.join(tl.join(rows[0], rows[4]), tl.join(rows[2], rows[6]))
    odd = tl.join(tl.join(rows[1], rows[5]), tl.join(rows[3], rows[7]))
    pairs = tl.join(
        tl.join(_pair(even, odd, 0, BITS), _pair(even, odd, 2, BITS)),
        tl.join(_pair(even, odd, 1, BITS), _pair(even, odd, 3, BITS)),
    )
    codes = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)

    # Rows and columns may come in any order, so choose the one in which no code changes threads.
    codes = codes.reshape(ROWS // 32, 8, 4, COLUMNS // 32, 2, 2, 4, 2)
    codes = codes.permute(3, 6, 1, 0, 4, 2, 5, 7).reshape(COLUMNS, ROWS)
    weights = weights.reshape(ROWS // 32, 4, 2, 4, HEADS)
    return tl.dot(codes, weights.permute(0, 2, 1, 3, 4).reshape(ROWS, HEADS), sums)
