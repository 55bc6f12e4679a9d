"""The running softmax of one split of the tokens, and the kernel that merges the splits.

Scores are [tokens, heads]. A split leaves one record for each head: its unnormalized output, then its
largest score and the sum of its weights.
"""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from kvlens.kernels import layout
from kvlens.kernels.gpu.codes import padded

MASKED = tl.constexpr(layout.MASKED)
HEADS = tl.constexpr(8)  # query heads a program: the width of a tensor core's tile
RECORD_TAIL = tl.constexpr(16)  # floats after the output; more than two, to keep records aligned


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)  # one instruction, where tl.exp takes four


@triton.jit
def start_softmax(DIM: tl.constexpr):
    """Output, top and total. A figure for each head is kept as [1, heads]: given a vector, Triton
    would work the softmax out twice, in two layouts."""
    top = tl.full([1, HEADS], MASKED / 2, tl.float32)
    return tl.full([padded(DIM), HEADS], 0, tl.float32), top, tl.full([1, HEADS], 0, tl.float32)


@triton.jit
def softmax_step(scores, positions, top, total, scoring):
    """The tokens' weights, the factor by which earlier sums fade, and the new top and total.

    `positions` is [tokens, 1], with -1 at an unused slot.
    """
    softcap, first, has_bias, bias_rows = scoring
    visible = positions >= first
    if softcap > 0:
        # tanh, from an exponential that cannot overflow
        decay = _exp(tl.abs(scores) * (-2 / softcap))
        scores = tl.where(scores < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
    if has_bias != 0:
        bias = tl.load(bias_rows + (positions - first), visible, 0)
        scores = tl.where(bias > MASKED, scores + bias, MASKED)
    scores = tl.where(visible, scores, MASKED)
    new_top = tl.maximum(top, tl.max(scores, 0, keep_dims=True))
    weights, fade = _exp(scores - new_top), _exp(top - new_top)
    return weights, fade, new_top, total * fade + tl.sum(weights, 0, keep_dims=True)


@triton.jit
def store_records(records, is_head, output, channels, top, total, DIM: tl.constexpr):
    tl.store(records + channels[:, None], output, is_head & (channels < DIM)[:, None])
    tl.store(records + DIM, top, is_head)
    tl.store(records + DIM + 1, total, is_head)


@triton.jit
def _merge_records(records, begin, end, DIM: tl.constexpr, AT_ONCE: tl.constexpr):
    channels = tl.arange(0, padded(DIM))
    output = tl.full([padded(DIM)], 0, tl.float32)
    top, total = tl.full([], MASKED / 2, tl.float32), tl.full([], 0, tl.float32)
    for start in range(begin, end, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)
        record, exists = records + split * (DIM + RECORD_TAIL), split < end
        outputs = tl.load(record[:, None] + channels[None, :], exists[:, None] & (channels < DIM)[None, :], 0)
        tops, totals = tl.load(record + DIM, exists, MASKED), tl.load(record + DIM + 1, exists, 0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        weights, fade = tl.exp(tops - new_top), tl.exp(top - new_top)
        output = output * fade + tl.sum(outputs * weights[:, None], 0)
        top, total = new_top, total * fade + tl.sum(totals * weights, 0)
    return output, top, total


@triton.jit(do_not_specialize=["block_splits", "splits"])
def merge_splits(out, records, rotation, block_splits, splits, DIM: tl.constexpr, ROTATED: tl.constexpr):
    """One program a query head. The blocks' splits come first, and only their values are rotated."""
    head = tl.program_id(0).to(tl.int64)
    records += head * splits * (DIM + RECORD_TAIL)
    coded, coded_top, coded_total = _merge_records(records, 0, block_splits, DIM, 32)
    exact, exact_top, exact_total = _merge_records(records, block_splits, splits, DIM, 16)
    channels = tl.arange(0, padded(DIM))
    if ROTATED:
        rotated = coded
        coded = tl.full([padded(DIM)], 0, tl.float32)
        AT_ONCE: tl.constexpr = 32 if DIM > 128 else padded(DIM)  # rows of the matrix that fit in registers
        for start in range(0, DIM, AT_ONCE):
            rows = start + tl.arange(0, AT_ONCE)
            inside = (rows < DIM)[:, None] & (channels < DIM)[None, :]
            matrix = tl.load(rotation + rows[:, None] * DIM + channels[None, :], inside, 0)
            if padded(DIM) == AT_ONCE:
                part = rotated
            else:
                part = tl.sum(tl.where(rows[:, None] == channels[None, :], rotated[None, :], 0), 1)
            coded += tl.sum(matrix * part[:, None], 0)
    top = tl.maximum(coded_top, exact_top)
    coded_share, exact_share = tl.exp(coded_top - top), tl.exp(exact_top - top)
    total = tl.maximum(coded_total * coded_share + exact_total * exact_share, 1e-30)
    tl.store(out + head * DIM + channels, (coded * coded_share + exact * exact_share) / total, channels < DIM)
