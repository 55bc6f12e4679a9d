"""The record that describes one cache layer's attention to the CPU kernels. Tensors are given by address."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvlens.kernels.jit import worker_count
from kvlens.kernels.layout import SPAN, Blocks, Coding, Rows, Scoring, tier_size
from kvlens.kernels.products import FORMAT_OF
from kvlens.kernels.simd import LANES
from kvlens.units import ceil_div


def _whole_numbers(names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names.split()]


# The rows of keys, or of values. `stride` counts the bytes from one head's to the next's.
_SIDE = np.dtype(
    _whole_numbers("rows stride row_bytes dim format")
    + _whole_numbers("bits levels lowest_level runs scales zeros scale_format rotation rule")
)
_CALL = """
    clipped
    query query_stride out appends batch kv_heads share key_dim value_dim row_tasks block_tasks
    first bias bias_batch_stride bias_head_stride sink_logits row_scales row_count row_start
    key_codes key_grids value_codes value_grids key_order tier spans block_count block_capacity group
    key_bits value_bits keys_per_channel rotation sinks sink_keys sink_values sink_positions
"""
_OTHERS: list[Any] = [("scale", "f8"), ("softcap", "f8"), ("keys", _SIDE), ("values", _SIDE)]
JOB = np.dtype(_whole_numbers("partials scratch") + _OTHERS + _whole_numbers(_CALL))
_PACKING = struct.Struct(f"=2q2d{JOB.itemsize // 8 - 4}q")  # several times as fast as numpy's conversion
DECODED_TOKENS = 16  # of coded rows at a time, in a worker's scratch
SCRATCH_SPANS = 3  # for each query head of a task: its scores, its weights, and those weights rounded
_NO_BLOCKS: tuple[int, ...] = (0,) * 18


class Queries(NamedTuple):
    """Where a batch's float32 queries are, and where its outputs go."""

    address: int
    stride: int  # floats from one sequence's to the next's
    heads: int
    out: int
    appends: bool = False  # the new token's keys and values follow its queries, and become the newest row


class Described(NamedTuple):
    """A job that has no memory to work in yet."""

    fields: tuple[float, ...]  # those of JOB, from `scale` on
    share: int
    heads: int  # KV heads, through the batch
    spans: int  # through those heads
    partial_floats: int


NO_JOB = Described((0,) * (JOB.itemsize // 8 - 2), 0, 0, 0, 0)


class Jobs(NamedTuple):
    memory: bytearray  # the records [layers, jobs that run together]
    layers: list[tuple[int, int, int, int]]  # each one's offset in that memory, jobs, spans and heads
    workers: int
    scratch: Tensor  # from torch, so that the memory figures see it

    @property
    def records(self) -> Any:
        return np.frombuffer(self.memory, JOB).reshape(len(self.layers), -1)


def describe(queries: Queries, rows: Rows, blocks: Blocks | None, scoring: Scoring) -> Described:
    (batch, kv_heads, _, _), (key_dim, value_dim), bias = rows.keys.shape, rows.dims, scoring.bias
    row_tasks, block_tasks, block_fields = ceil_div(rows.length, SPAN), 0, _NO_BLOCKS
    if blocks is not None:
        block_fields = _block_fields(blocks, key_dim)
        block_tasks = ceil_div(blocks.length, SPAN // blocks.key_codes.shape[-1])
        block_tasks += blocks.sink_positions.shape[1] > 0
    share = queries.heads // kv_heads
    fields = (
        scoring.scale, scoring.softcap or 0.0,
        *_side(rows.keys, key_dim, rows.codings[0]), *_side(rows.values, value_dim, rows.codings[1]), 0,
        queries.address, queries.stride, queries.out, queries.appends,
        batch, kv_heads, share, key_dim, value_dim, row_tasks, block_tasks,
        scoring.first, *((0, 0, 0) if bias is None else (bias.data_ptr(), bias.stride(0), bias.stride(1))),
        _address(scoring.sink_logits), _address(rows.scales), rows.length, rows.start,
        *block_fields,
    )  # fmt: skip
    spans = batch * kv_heads * (row_tasks + block_tasks)
    return Described(fields, share, batch * kv_heads, spans, spans * share * (value_dim + LANES))


def with_scratch(described: Sequence[Sequence[Described]]) -> Jobs:
    layers, share, most = [], 0, 0
    for index, jobs in enumerate(described):
        _, shares, heads, spans, partial_floats = zip(*jobs, strict=True)
        layers.append((index * len(jobs) * JOB.itemsize, len(jobs), sum(spans), sum(heads)))
        share, most = max(share, *shares), max(most, sum(partial_floats))
    workers, memory = worker_count(), bytearray()
    own = workers * (share * SCRATCH_SPANS + DECODED_TOKENS) * SPAN
    scratch = torch.empty(own + most, dtype=torch.float32)
    start = scratch.data_ptr()
    for jobs in described:
        partials = start + 4 * own
        for job in jobs:
            memory += _PACKING.pack(partials, start, *job.fields)
            partials += 4 * job.partial_floats
    return Jobs(memory, layers, workers, scratch)


def _side(rows: Tensor, dim: int, coding: Coding | None) -> tuple[int, ...]:
    (_, _, capacity, width), size = rows.shape, rows.itemsize
    place = (
        rows.data_ptr(),
        size * (capacity * width if rows.is_contiguous() else rows.stride(1)),
        size * width,
        dim,
    )
    if coding is None:
        return (*place, FORMAT_OF[rows.dtype], 0, 0, 0, 0, 0, 0, 0, 0, 0)
    table = coding.levels if coding.lowest_level is None else None
    return (
        *place, 0, coding.bits, _address(table), coding.lowest_level or 0, coding.scales.shape[3],
        coding.scales.data_ptr(), _address(coding.zeros), FORMAT_OF[coding.scales.dtype],
        _address(coding.rotation), coding.rule,
    )  # fmt: skip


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
