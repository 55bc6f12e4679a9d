"""`quantize.quantize_blocks` for the CPU: a block at a time, with 16 grids fitted at once."""

from typing import Any

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from kvlens.kernels.jit import LOCK, helper, kernel, routine, worker_count
from kvlens.kernels.layout import tier_size
from kvlens.kernels.narrowing import store_float
from kvlens.kernels.products import FLOAT16
from kvlens.kernels.quantize import HALF_MAX, REFITS, SMALLEST_SCALE, Coded, Scheme, block_spans
from kvlens.kernels.simd import (
    LANES,
    floats,
    load,
    load_half,
    maximum,
    minimum,
    nearest,
    octets,
    pointer,
    shorts,
    splat,
    store,
)

_FLUSH = np.dtype(
    [
        (name, "i8")
        for name in """
        keys values key_stride value_stride counted heads kv_heads blocks key_dim value_dim tier rotation
        key_bits value_bits group keys_per_channel refit workers scratch scratch_floats
        key_codes key_grids value_codes value_grids key_order
        """.split()  # noqa: SIM905
    ]
)


def quantize_blocks(
    keys: Tensor, values: Tensor, counted: Tensor | None, position: int, scheme: Scheme
) -> Coded:
    """keys and values are float16, and slices along the tokens of contiguous tensors."""
    (batch, kv_heads, tokens, key_dim), value_dim, group = keys.shape, values.shape[3], scheme.group
    shape, workers = (batch, kv_heads, tokens // group), worker_count()
    counted = None if counted is None else counted.contiguous()
    key_order = torch.empty(*shape, key_dim, dtype=torch.uint8) if scheme.mixed else None
    parts = (
        torch.empty(*shape, key_dim * scheme.key_bits // 8, group, dtype=torch.uint8),
        keys.new_empty(*shape, 2, key_dim if scheme.keys_per_channel else group),
        torch.empty(*shape, group * scheme.value_bits // 8, value_dim, dtype=torch.uint8),
        values.new_empty(*shape, 2, group),
    )
    widest = max(key_dim, value_dim, group)
    scratch = torch.empty(workers, (2 * group + 4) * widest, dtype=torch.float32)  # see `_parts`
    fields = (
        keys.data_ptr(), values.data_ptr(), keys.stride(1), values.stride(1),
        0 if counted is None else counted.data_ptr(),
        batch * kv_heads, kv_heads, shape[2], key_dim, value_dim,
        tier_size(key_dim) * scheme.mixed, (value_dim & -value_dim) if scheme.rotate else 1,
        scheme.key_bits, scheme.value_bits, group, scheme.keys_per_channel, scheme.refit,
        workers, scratch.data_ptr(), scratch.shape[1],
        *(part.data_ptr() for part in parts), 0 if key_order is None else key_order.data_ptr(),
    )  # fmt: skip
    with LOCK:
        _flush(np.array([fields], dtype=_FLUSH))
    return Coded(*parts, block_spans(position, tokens, group, keys.device), key_order)


@helper
def _mean(x: int, rows: int, stride: int, shares: int) -> Any:
    mean = splat(0.0)
    for row in range(rows):
        mean = mean + load(x + 4 * row * stride) * splat(floats(shares)[row])
    return mean


@helper
def _codes(x: Any, scale: Any, zero: Any, levels: Any) -> Any:
    return nearest(minimum(maximum((x - zero) / scale, splat(0.0)), levels))


@helper
def _quantize(x: int, rows: int, columns: int, shares: int, all_levels: int, refit: int, grids: int) -> None:
    """x [rows, columns] becomes codes, with a grid for each column, as in `quantize.quantize`.

    `shares` [rows] weigh the rows that shape the grids, and add up to 1. grids: [2, columns], float16.
    """
    for column in range(0, columns, LANES):
        first, levels = x + 4 * column, load(all_levels + 4 * column)
        zero, high = splat(HALF_MAX), splat(-HALF_MAX)
        for row in range(rows):
            if floats(shares)[row]:
                number = load(first + 4 * row * columns)
                zero, high = minimum(number, zero), maximum(number, high)
        scale = maximum((high - zero) / levels, splat(SMALLEST_SCALE))
        mean = _mean(first, rows, columns, shares)
        for _ in range(REFITS * refit):
            middle = levels * splat(0.5)  # sums of codes around it lose no digits
            mean_code = square = product = splat(0.0)
            for row in range(rows):
                number = load(first + 4 * row * columns)
                code = _codes(number, scale, zero, levels) - middle
                weighted = code * splat(floats(shares)[row])
                mean_code, square = mean_code + weighted, square + weighted * code
                product = product + weighted * (number - mean)
            slope = product / maximum(square - mean_code * mean_code, splat(1e-6))
            scale = maximum(slope, splat(SMALLEST_SCALE))
            zero = mean - scale * (mean_code + middle)
        # The codes are chosen for the grid as it will be stored.
        scale = _stored(scale, all_levels + 4 * column, grids + 2 * column)
        zero = _stored(zero, all_levels + 4 * column, grids + 2 * (columns + column))
        for row in range(rows):
            store(first + 4 * row * columns, _codes(load(first + 4 * row * columns), scale, zero, levels))


@helper
def _stored(numbers: Any, spare: int, halves: int) -> Any:
    store(spare, numbers)
    for lane in range(LANES):
        store_float(FLOAT16, halves, lane, floats(spare)[lane])
    return load_half(halves)


@helper
def _pack(
    codes: int, order: int, rows: int, row_step: int, columns: int, step: int, bits: int, out: int
) -> None:
    """As `bitpack.pack`. Row r of the result comes from `order[r] * row_step` floats into `codes`."""
    for first in range(0, rows, 8):
        for column in range(columns):
            word = 0
            for row in range(8):
                word |= (
                    int(floats(codes)[octets(order)[first + row] * row_step + column * step]) << row * bits
                )
            for part in range(bits):
                octets(out)[(first // 8 * bits + part) * columns + column] = word >> 8 * part


@helper
def _widen(halves: int, count: int, out: int) -> None:
    for i in range(0, count, LANES):
        store(out + 4 * i, load_half(halves + 2 * i))


@helper
def _transpose(x: int, rows: int, columns: int, out: int) -> None:
    for column in range(columns):
        for row in range(rows):
            floats(out)[column * rows + row] = floats(x)[row * columns + column]


@helper
def _rotate(x: int, rows: int, columns: int, size: int) -> None:
    """The Hadamard rotation of each `size` rows, by sums and differences."""
    distance = 1
    while distance < size:
        factor = splat(1.0 if 2 * distance < size else size**-0.5)
        for row in range(rows):
            for column in range(0, 0 if row & distance else columns, LANES):
                near = x + 4 * (row * columns + column)
                far = near + 4 * distance * columns
                left, right = load(near), load(far)
                store(near, (left + right) * factor)
                store(far, (left - right) * factor)
        distance *= 2


@helper
def _fill(at: int, count: int, value: float) -> None:
    for i in range(count):
        floats(at)[i] = value


@helper
def _sort_channels(keys: int, tokens: int, dim: int, shares: int, variances: int, order: int) -> None:
    """The channel that varies most comes first."""
    for column in range(0, dim, LANES):
        mean, variance = _mean(keys + 4 * column, tokens, dim, shares), splat(0.0)
        for token in range(tokens):
            away = load(keys + 4 * (token * dim + column)) - mean
            variance = variance + away * away * splat(floats(shares)[token])
        store(variances + 4 * column, maximum(variance, splat(0.0)))  # never NaN, so the ranks are distinct
    for channel in range(dim):
        own, rank = floats(variances)[channel], 0
        for other in range(dim):
            rank += (floats(variances)[other] > own) | ((floats(variances)[other] == own) & (other < channel))
        octets(order)[rank] = channel


@helper
def _quantize_tokens(
    job: Any, halves: int, dim: int, bits: int, rotation: int, grids: int, scratch: int
) -> None:
    """Leaves their codes [dim, group] in the second part of the scratch."""
    by_token, by_channel, shares, levels, _, _ = _parts(job, scratch)
    _widen(halves, job.group * dim, by_token)
    _transpose(by_token, job.group, dim, by_channel)
    _rotate(by_channel, dim, job.group, rotation)
    _fill(shares, dim, 1 / dim)
    _fill(levels, job.group, (1 << bits) - 1)
    _quantize(by_channel, dim, job.group, shares, levels, job.refit, grids)


@helper
def _parts(job: Any, scratch: int) -> tuple[int, int, int, int, int, int]:
    """A worker's scratch: a block as [group, dim] and as [dim, group], and four vectors."""
    vector = 4 * max(job.key_dim, job.value_dim, job.group)
    first = scratch + 2 * job.group * vector
    return (
        scratch,
        scratch + job.group * vector,
        first,
        first + vector,
        first + 2 * vector,
        first + 3 * vector,
    )


@routine("void(int64, int64)")
def _work(address: int, worker: int) -> None:
    job = carray(pointer(address), 1, _FLUSH)[0]
    group, key_dim, value_dim, count = job.group, job.key_dim, job.value_dim, job.heads * job.blocks
    scratch = job.scratch + 4 * worker * job.scratch_floats
    by_token, by_channel, shares, levels, variances, in_order = _parts(job, scratch)
    for i in range(max(key_dim, value_dim, group)):
        octets(in_order)[i] = i

    for block in range(count * worker // job.workers, count * (worker + 1) // job.workers):
        head, token = block // job.blocks, block % job.blocks * group
        keys, bits = job.keys + 2 * (head * job.key_stride + token * key_dim), job.key_bits
        codes = job.key_codes + block * key_dim * bits // 8 * group
        if job.keys_per_channel:
            _widen(keys, group * key_dim, by_token)
            counted, real = job.counted + head // job.kv_heads * job.blocks * group + token, 0
            for i in range(group):
                floats(shares)[i] = octets(counted)[i] if job.counted else 1
                real += floats(shares)[i] > 0
            for i in range(group):
                floats(shares)[i] /= max(real, 1)
            order = job.key_order + block * key_dim if job.key_order else in_order
            if job.key_order:
                _sort_channels(by_token, group, key_dim, shares, variances, order)
            for slot in range(key_dim):
                width = bits + (slot < job.tier) - (slot >= key_dim - job.tier)
                floats(levels)[octets(order)[slot]] = (1 << width) - 1
            _quantize(by_token, group, key_dim, shares, levels, job.refit, variances)
            for slot in range(key_dim):
                for part in range(2):
                    grid = shorts(variances)[part * key_dim + octets(order)[slot]]
                    shorts(job.key_grids)[(2 * block + part) * key_dim + slot] = grid
            for rows, width in ((job.tier, bits + 1), (key_dim - 2 * job.tier, bits), (job.tier, bits - 1)):
                _pack(by_token, order, rows, 1, group, key_dim, width, codes)
                order, codes = order + rows, codes + rows * width // 8 * group
        else:
            _quantize_tokens(job, keys, key_dim, bits, 1, job.key_grids + 4 * block * group, scratch)
            _pack(by_channel, in_order, key_dim, group, group, 1, bits, codes)
        values, bits = job.values + 2 * (head * job.value_stride + token * value_dim), job.value_bits
        _quantize_tokens(
            job, values, value_dim, bits, job.rotation, job.value_grids + 4 * block * group, scratch
        )
        codes = job.value_codes + block * group * bits // 8 * value_dim
        _pack(by_channel, in_order, group, 1, value_dim, group, bits, codes)


@kernel(parallel=True)
def _flush(jobs: Any) -> None:
    for worker in prange(jobs[0].workers):
        _work(jobs.ctypes.data, np.int64(worker))
