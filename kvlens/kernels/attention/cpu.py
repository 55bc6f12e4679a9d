"""Decode attention on the CPU, straight on the stored codes.

The tokens of each KV head are cut into spans. A task attends over one span for all the query heads
that share that KV head, and the partial results are then merged. Spans have a fixed length, so the
result does not depend on the number of threads.
"""

from typing import Any

import numpy as np
from numba import carray, prange
from torch import Tensor

from kvlens.kernels.jit import LOCK, helper, kernel, routine, worker_count
from kvlens.kernels.layout import MASKED, Blocks, Rows, Scoring, tier_size
from kvlens.kernels.products import FLOAT16, FLOAT32, FORMAT_OF, dot_rows, mix_rows
from kvlens.kernels.simd import (
    LANES,
    exp,
    floats,
    gather,
    ints,
    largest,
    load,
    load_half,
    maximum,
    pointer,
    splat,
    store,
    total,
)
from kvlens.units import ceil_div

SPAN = 256  # tokens a task; also the largest group and head size

# One record describes a call. Tensors are given by address.
JOB = np.dtype(
    [("scale", "f8"), ("softcap", "f8")]
    + [
        (name, "i8")
        for name in """
        query out scratch partials workers batch kv_heads share key_dim value_dim row_tasks block_tasks
        first bias bias_batch_stride bias_head_stride
        row_format row_bytes keys values row_scales row_count row_start key_capacity value_capacity
        key_codes key_grids value_codes value_grids key_order tier spans block_count block_capacity group
        key_bits value_bits keys_per_channel rotation sinks sink_keys sink_values sink_positions
        """.split()  # noqa: SIM905
    ]
)
_NO_BLOCKS: tuple[int, ...] = (0,) * 18


def supports(query: Tensor, rows: Rows) -> bool:
    key_dim, value_dim = query.shape[-1], rows.values.shape[-1]
    return key_dim % LANES == 0 and value_dim % LANES == 0 and max(key_dim, value_dim) <= SPAN


def attend(query: Tensor, rows: Rows, blocks: Blocks | None, scoring: Scoring) -> Tensor:
    """query [batch, heads, 1, key_dim] -> [batch, heads, 1, value_dim], float32."""
    # Each tensor whose address is taken stays bound to a name until the kernel returns.
    query = query.float().contiguous()
    (keys, key_capacity), (values, value_capacity) = _addressable(rows.keys), _addressable(rows.values)
    batch, heads, _, key_dim = query.shape
    _, kv_heads, _, value_dim = values.shape
    share, workers = heads // kv_heads, worker_count()

    row_tasks, block_tasks, block_fields = ceil_div(rows.length, SPAN), 0, _NO_BLOCKS
    if blocks is not None:
        block_fields = _block_fields(blocks, key_dim)
        block_tasks = ceil_div(blocks.length, SPAN // blocks.key_codes.shape[-1])
        block_tasks += blocks.sink_positions.shape[1] > 0
    bias_fields = (0, 0, 0)
    if scoring.bias is not None:
        bias = scoring.bias.contiguous().expand(batch, heads, 1, -1)
        bias_fields = (bias.data_ptr(), bias.stride(0), bias.stride(1))

    # Scratch comes from torch, so that the memory figures see it.
    scratch_floats = workers * share * 2 * SPAN
    partial_floats = batch * heads * (row_tasks + block_tasks) * (value_dim + LANES)
    scratch = query.new_empty(scratch_floats + partial_floats)
    out = query.new_empty(batch, heads, 1, value_dim)
    job = (
        scoring.scale, scoring.softcap or 0.0,
        query.data_ptr(), out.data_ptr(), scratch.data_ptr(), scratch.data_ptr() + 4 * scratch_floats,
        workers, batch, kv_heads, share, key_dim, value_dim, row_tasks, block_tasks,
        scoring.first, *bias_fields,
        FORMAT_OF[keys.dtype], keys.itemsize, keys.data_ptr(), values.data_ptr(), _address(rows.scales),
        rows.length, rows.start, key_capacity, value_capacity,
        *block_fields,
    )  # fmt: skip
    with LOCK:
        _attend(np.array([job], dtype=JOB))
    return out


def _addressable(rows: Tensor) -> tuple[Tensor, int]:
    """The rows, and how many lie between one head and the next. A window's slice is read in place."""
    _, heads, count, dim = rows.shape
    if rows.is_contiguous():
        return rows, count
    batch_stride, head_stride, row_stride, channel_stride = rows.stride()
    if (
        (row_stride, channel_stride) == (dim, 1)
        and head_stride % dim == 0
        and batch_stride == heads * head_stride
    ):
        return rows, head_stride // dim
    return rows.contiguous(), count


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _block_fields(blocks: Blocks, key_dim: int) -> tuple[int, ...]:
    _, _, capacity, _, group = blocks.key_codes.shape
    return (
        blocks.key_codes.data_ptr(), blocks.key_grids.data_ptr(),
        blocks.value_codes.data_ptr(), blocks.value_grids.data_ptr(),
        _address(blocks.key_order), 0 if blocks.key_order is None else tier_size(key_dim),
        blocks.spans.data_ptr(), blocks.length, capacity, group,
        blocks.key_bits, blocks.value_bits, blocks.keys_per_channel, _address(blocks.rotation),
        blocks.sink_positions.shape[1], blocks.sink_keys.data_ptr(), blocks.sink_values.data_ptr(),
        blocks.sink_positions.data_ptr(),
    )  # fmt: skip


@helper
def _attend_rows(job: Any, head: int, first_row: int, scores: int, partial: int) -> None:
    count = min(SPAN, job.row_count - first_row)
    query = job.query + 4 * head * job.share * job.key_dim
    keys = job.keys + (head * job.key_capacity + first_row) * job.key_dim * job.row_bytes
    values = job.values + (head * job.value_capacity + first_row) * job.value_dim * job.row_bytes
    key_scale = value_scale = 1.0
    if job.row_scales:
        key_scale = floats(job.row_scales)[head % job.kv_heads]
        value_scale = floats(job.row_scales)[job.kv_heads + head % job.kv_heads]

    dot_rows(job.row_format, job.share, query, keys, count, job.key_dim, scores, SPAN)
    _scale_and_cap(job, scores, count, job.scale * key_scale)
    _mask(job, head, scores, count, job.row_start + first_row)
    _softmax(job, scores, count, partial)
    stride = job.value_dim + LANES
    mix_rows(job.row_format, job.share, scores, SPAN, values, count, job.value_dim, partial, stride)
    for g in range(job.share):
        _multiply(partial + 4 * g * stride, job.value_dim, value_scale)


@helper
def _attend_sinks(job: Any, head: int, scores: int, partial: int) -> None:
    query = job.query + 4 * head * job.share * job.key_dim
    keys = job.sink_keys + 2 * head * job.sinks * job.key_dim
    values = job.sink_values + 2 * head * job.sinks * job.value_dim
    dot_rows(FLOAT16, job.share, query, keys, job.sinks, job.key_dim, scores, SPAN)
    _scale_and_cap(job, scores, job.sinks, job.scale)
    for sink in range(job.sinks):
        _mask(job, head, scores + 4 * sink, 1, _sink_position(job, head, sink))
    _softmax(job, scores, job.sinks, partial)
    mix_rows(
        FLOAT16, job.share, scores, SPAN, values, job.sinks, job.value_dim, partial, job.value_dim + LANES
    )


@helper
def _attend_blocks(job: Any, head: int, first_block: int, scores: int, partial: int) -> None:
    blocks = min(SPAN // job.group, job.block_count - first_block)
    stored = head * job.block_capacity + first_block
    query = job.query + 4 * head * job.share * job.key_dim
    spare = scores + 4 * job.share * SPAN  # the second half of this worker's scratch
    for block in range(blocks):
        if job.keys_per_channel:
            _score_per_channel(job, query, stored + block, scores + 4 * block * job.group, spare)
        else:
            _score_per_token(job, query, stored + block, scores + 4 * block * job.group)
    _scale_and_cap(job, scores, blocks * job.group, job.scale)
    for block in range(blocks):
        span = ints(job.spans + 8 * (first_block + block))
        start, length = np.int64(span[0]), np.int64(span[1])
        block_scores = scores + 4 * block * job.group
        _mask(job, head, block_scores, length, start)
        _hide(job, block_scores, length, job.group)
        for sink in range(job.sinks):
            slot = _sink_position(job, head, sink) - start
            if 0 <= slot < length:
                _hide(job, block_scores, slot, slot + 1)
    _softmax(job, scores, blocks * job.group, partial)
    _mix_blocks(job, stored, blocks, scores, partial)


@helper
def _score_per_channel(job: Any, query: int, block: int, scores: int, weights: int) -> None:
    """q . (code * scale + zero) = (q * scale) . code + q . zero"""
    dim, bits = job.key_dim, job.key_bits
    scales = job.key_grids + 4 * block * dim
    for g in range(job.share):
        source, target = query + 4 * g * dim, weights + 4 * g * SPAN
        offset = splat(0.0)
        for c in range(0, dim, LANES):
            q = gather(source, job.key_order + block * dim + c) if job.key_order else load(source + 4 * c)
            store(target + 4 * c, q * load_half(scales + 2 * c))
            offset = offset + q * load_half(scales + 2 * (dim + c))
        _fill(scores + 4 * g * SPAN, job.group, total(offset))
    codes = job.key_codes + block * dim * bits // 8 * job.group
    for rows, width in ((job.tier, bits + 1), (dim - 2 * job.tier, bits), (job.tier, bits - 1)):
        if rows:
            mix_rows(width, job.share, weights, SPAN, codes, rows, job.group, scores, SPAN)
        weights, codes = weights + 4 * rows, codes + rows * width // 8 * job.group


@helper
def _score_per_token(job: Any, query: int, block: int, scores: int) -> None:
    """q . (code * scale + zero) = (q . code) * scale + sum(q) * zero"""
    codes = job.key_codes + block * job.key_dim * job.key_bits // 8 * job.group
    scales = job.key_grids + 4 * block * job.group
    for g in range(job.share):
        _fill(scores + 4 * g * SPAN, job.group, 0.0)
    mix_rows(job.key_bits, job.share, query, job.key_dim, codes, job.key_dim, job.group, scores, SPAN)
    for g in range(job.share):
        sums = splat(0.0)
        for c in range(0, job.key_dim, LANES):
            sums = sums + load(query + 4 * (g * job.key_dim + c))
        for t in range(0, job.group, LANES):
            at = scores + 4 * (g * SPAN + t)
            scale, zero = load_half(scales + 2 * t), load_half(scales + 2 * (job.group + t))
            store(at, load(at) * scale + splat(total(sums)) * zero)


@helper
def _mix_blocks(job: Any, first_block: int, blocks: int, weights: int, partial: int) -> None:
    """p . (code * scale + zero) = (p * scale) . code + p . zero"""
    stride = job.value_dim + LANES
    for g in range(job.share):
        offset = splat(0.0)
        for block in range(blocks):
            scales = job.value_grids + 4 * (first_block + block) * job.group
            for t in range(0, job.group, LANES):
                at = weights + 4 * (g * SPAN + block * job.group + t)
                offset = offset + load(at) * load_half(scales + 2 * (job.group + t))
                store(at, load(at) * load_half(scales + 2 * t))
        _fill(partial + 4 * g * stride, job.value_dim, total(offset))
    codes = job.value_codes + first_block * job.group * job.value_bits // 8 * job.value_dim
    mix_rows(
        job.value_bits, job.share, weights, SPAN, codes, blocks * job.group, job.value_dim, partial, stride
    )


@helper
def _sink_position(job: Any, head: int, sink: int) -> int:
    return int(ints(job.sink_positions)[head // job.kv_heads * job.sinks + sink])


@helper
def _fill(at: int, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(at + 4 * i, splat(value))


@helper
def _multiply(at: int, count: int, factor: float) -> None:
    for i in range(0, count, LANES):
        store(at + 4 * i, load(at + 4 * i) * splat(factor))


@helper
def _scale_and_cap(job: Any, scores: int, count: int, scale: float) -> None:
    for g in range(job.share):
        row = scores + 4 * g * SPAN
        _multiply(row, count, scale)
        if job.softcap:  # cap * tanh(x / cap), with tanh(y) = 2 / (1 + e^(-2y)) - 1
            for i in range(0, count, LANES):
                y = maximum(splat(-20.0), load(row + 4 * i) / splat(job.softcap))
                tanh = splat(2.0) / (splat(1.0) + exp(splat(-2.0) * y)) - splat(1.0)
                store(row + 4 * i, tanh * splat(job.softcap))


@helper
def _hide(job: Any, scores: int, start: int, stop: int) -> None:
    for g in range(job.share):
        for slot in range(start, stop):
            floats(scores)[g * SPAN + slot] = MASKED


@helper
def _mask(job: Any, head: int, scores: int, count: int, position: int) -> None:
    """Apply the window and the bias to the scores of `count` tokens from `position` on."""
    too_old = min(count, max(0, job.first - position))
    _hide(job, scores, 0, too_old)
    if job.bias:
        for g in range(job.share):
            query_head = head % job.kv_heads * job.share + g
            row = head // job.kv_heads * job.bias_batch_stride + query_head * job.bias_head_stride
            bias, out = floats(job.bias + 4 * (row + position - job.first)), floats(scores + 4 * g * SPAN)
            for slot in range(too_old, count):
                out[slot] = out[slot] + bias[slot] if bias[slot] > np.float32(MASKED) else np.float32(MASKED)


@helper
def _softmax(job: Any, scores: int, count: int, partial: int) -> None:
    """Scores become e^(score - top); the top and the total go to the end of each partial."""
    _hide(job, scores, count, (count + LANES - 1) // LANES * LANES)
    for g in range(job.share):
        row = scores + 4 * g * SPAN
        tops, sums = splat(MASKED / 2), splat(0.0)
        for i in range(0, count, LANES):
            tops = maximum(load(row + 4 * i), tops)
        top = largest(tops)
        for i in range(0, count, LANES):
            weights = exp(load(row + 4 * i) - splat(top))
            store(row + 4 * i, weights)
            sums = sums + weights
        summary = floats(partial + 4 * (g * (job.value_dim + LANES) + job.value_dim))
        summary[0], summary[1] = top, total(sums)


@helper
def _merge(job: Any, head: int) -> None:
    tasks, stride = job.row_tasks + job.block_tasks, job.value_dim + LANES
    exact_tasks = job.row_tasks + (job.sinks > 0)
    out = job.out + 4 * head * job.share * job.value_dim
    rotated = job.scratch if job.rotation else out  # [share, value_dim]
    _fill(out, job.share * job.value_dim, 0.0)
    _fill(rotated, job.share * job.value_dim, 0.0)
    for g in range(job.share):
        partials = job.partials + 4 * (head * tasks * job.share + g) * stride
        summaries, step = floats(partials + 4 * job.value_dim), job.share * stride
        top, weight = np.float32(MASKED), np.float32(1e-30)
        for task in range(tasks):
            top = max(top, summaries[task * step])
        for task in range(tasks):
            summaries[task * step] = np.exp(summaries[task * step] - top)
            weight += summaries[task * step] * summaries[task * step + 1]
        for task in range(tasks):
            target = (out if task < exact_tasks else rotated) + 4 * g * job.value_dim
            factor = splat(summaries[task * step] / weight)
            for c in range(0, job.value_dim, LANES):
                store(target + 4 * c, load(target + 4 * c) + factor * load(partials + 4 * (task * step + c)))
    if job.rotation:  # rotating is linear, so it is undone once, on the sum
        size = job.value_dim
        mix_rows(FLOAT32, job.share, rotated, size, job.rotation, size, size, out, size)


# A routine is compiled where it is defined, so it stands below what it calls.
@routine("void(int64, int64)")
def _work(job_address: int, worker: int) -> None:
    job = carray(pointer(job_address), 1, JOB)[0]
    tasks = job.row_tasks + job.block_tasks
    scores = job.scratch + 4 * worker * job.share * 2 * SPAN  # [share, SPAN]
    for index in range(worker, job.batch * job.kv_heads * tasks, job.workers):
        head, task = index // tasks, index % tasks  # `head` counts through batch and KV heads
        # partial: [share, value_dim + LANES], a weighted sum, then its top score and its total weight
        partial = job.partials + 4 * index * job.share * (job.value_dim + LANES)
        _fill(partial, job.share * (job.value_dim + LANES), 0.0)
        if task < job.row_tasks:
            _attend_rows(job, head, task * SPAN, scores, partial)
        elif job.sinks and task == job.row_tasks:
            _attend_sinks(job, head, scores, partial)
        else:
            span = task - job.row_tasks - (job.sinks > 0)
            _attend_blocks(job, head, span * (SPAN // job.group), scores, partial)


@kernel(parallel=True)
def _attend(jobs: Any) -> None:
    for worker in prange(jobs[0].workers):
        _work(jobs.ctypes.data, np.int64(worker))
    for head in range(jobs[0].batch * jobs[0].kv_heads):
        _merge(jobs[0], head)
