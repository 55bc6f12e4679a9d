"""The host's side of the Triton kernels. It runs for every layer at every step, so it does little."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvlens.kernels.gpu import append, flush, softmax, splits
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.layout import Blocks, Rows, Scoring, tier_size
from kvlens.kernels.quantize import REFITS, Coded, Scheme
from kvlens.units import ceil_div

PROGRAMS_AN_SM = 8  # one-warp programs whose registers fit on a multiprocessor together
FEWEST_TILES, FEWEST_ROWS = 2, 128  # in a split: less would not pay for its start and its record
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}
_HEADS, _RECORD_TAIL, _ROW_TILE = softmax.HEADS.value, softmax.RECORD_TAIL.value, splits.ROW_TILE.value
_FORMATS = {
    torch.float16: splits.FLOAT16.value,
    torch.float8_e4m3fn: splits.E4M3.value,
    torch.float8_e5m2: splits.E5M2.value,
}


def attend(query: Tensor, rows: Rows, blocks: Blocks | None, scoring: Scoring) -> Tensor:
    """query [batch, heads, 1, dim] -> the same shape and dtype, in two launches."""
    batch, heads, _, dim = query.shape
    _, kv_heads, row_capacity, _ = rows.keys.shape
    device, streams, share = query.device, batch * kv_heads, heads // kv_heads
    query, head_sets = _unit_stride(query), ceil_div(share, _HEADS)
    bias, first = scoring.bias, scoring.first
    if bias is None and scoring.window is not None:
        first = max(first, rows.start + rows.length - scoring.window)

    wanted = _splits_wanted(device, streams * head_sets)
    row_begin = max(0, first - rows.start)
    row_count = rows.length - row_begin
    rows_a_split = max(FEWEST_ROWS, ceil_div(row_count, wanted * _ROW_TILE) * _ROW_TILE)
    exact_splits = ceil_div(row_count, rows_a_split)
    tensors: tuple[Tensor | None, ...]
    if blocks is None:
        block_splits, rotation = 0, None
        tensors, counts, shape = (None,) * 9, (0, 0, 0, 0), (0, 0, 0, 0, 0, False)
    else:
        _, _, capacity, _, group = blocks.key_codes.shape
        tile, sinks = min(group, 64 if dim <= 128 else 32), blocks.sink_positions.shape[1]
        tiles, exact_splits = blocks.length * (group // tile), exact_splits + (sinks > 0)
        tiles_a_split = max(FEWEST_TILES, ceil_div(tiles, max(wanted - exact_splits, ceil_div(wanted, 2))))
        block_splits, rotation = ceil_div(tiles, tiles_a_split), blocks.rotation
        order, tier = (
            (blocks.key_codes, 0) if blocks.key_order is None else (blocks.key_order, tier_size(dim))
        )
        tensors = (
            blocks.key_codes, blocks.key_grids, blocks.value_codes, blocks.value_grids, order, blocks.spans,
            blocks.sink_keys, blocks.sink_values, blocks.sink_positions,
        )  # fmt: skip
        counts = (tiles, tiles_a_split, capacity, sinks)
        shape = (group, tile, blocks.key_bits, blocks.value_bits, tier, blocks.keys_per_channel)

    count = block_splits + exact_splits
    floats = batch * heads * count * (dim + _RECORD_TAIL) + streams * head_sets * dim * _HEADS // 2
    records = torch.empty(floats, dtype=torch.float32, device=device)
    # An absent tensor is stood in for by one of its type, so that one compiled kernel serves both cases.
    if bias is None:
        bias, bias_fields = records, (0, 0, 0)
    else:
        bias = _unit_stride(bias).expand(batch, heads, 1, -1)
        bias_fields = (1, bias.stride(0), bias.stride(1))
    _run(
        splits.attend_splits, (streams, count, head_sets), device, 1,
        records, query, bias, _readable(rows.keys.contiguous()), _readable(rows.values.contiguous()),
        records if rows.scales is None else rows.scales, *tensors,
        float(scoring.scale), float(scoring.softcap or 0), first, kv_heads, share, *query.stride()[:2],
        *bias_fields, int(rows.scales is not None), row_begin, rows.length, rows.start, row_capacity,
        rows_a_split, block_splits, *counts, dim, _FORMATS[rows.keys.dtype], *shape,
    )  # fmt: skip
    out = query.new_empty(batch, heads, 1, dim)
    _run(
        softmax.merge_splits, (batch * heads,), device, 8 if rotation is not None else 4,
        out, records, rotation, block_splits, count, dim, rotation is not None,
    )  # fmt: skip
    return out


def append_token(rows: Rows, keys: Tensor, values: Tensor) -> None:
    """Write keys and values [batch, kv_heads, 1, dim] into the last of `rows`."""
    batch, kv_heads, capacity, dim = rows.keys.shape
    keys, values, scales = _unit_stride(keys), _unit_stride(values), rows.scales
    _run(
        append.append_token, (batch, kv_heads), keys.device, 1,
        _readable(rows.keys), _readable(rows.values), keys, values,
        _placeholder(keys.device) if scales is None else scales, *keys.stride()[:2], *values.stride()[:2],
        int(scales is not None), capacity, rows.length - 1, dim, _FORMATS[rows.keys.dtype],
    )  # fmt: skip


def quantize_blocks(
    keys: Tensor,
    values: Tensor,
    counted: Tensor | None,
    position: int,
    scheme: Scheme,
    metric: Tensor | None = None,
) -> Coded:
    """As `quantize.quantize_blocks`. Keys and values are a run of tokens out of contiguous rows."""
    batch, kv_heads, tokens, dim = keys.shape
    device, group = keys.device, scheme.group
    each = (batch, kv_heads, tokens // group)
    capacity = (keys.stride(0) // kv_heads if batch > 1 else keys.stride(1)) // dim
    made = Coded(
        keys.new_empty(*each, dim // 8 * scheme.key_bits, group, dtype=torch.uint8),
        keys.new_empty(*each, 2, dim if scheme.keys_per_channel else group),
        keys.new_empty(*each, group // 8 * scheme.value_bits, dim, dtype=torch.uint8),
        keys.new_empty(*each, 2, group),
        keys.new_empty(1, 1, each[2], 2, dtype=torch.int32),
        keys.new_empty(*each, dim, dtype=torch.uint8) if scheme.mixed else None,
    )
    notes = keys.new_empty(
        *each, 0 if metric is None else dim, flush.NOTES.value + group, dtype=torch.float32
    )
    _run(
        flush.quantize_blocks, (batch * kv_heads, each[2], 2), device, 4,
        keys, values, made.key_codes if counted is None else counted.contiguous().view(torch.uint8),
        hadamard(dim, device) if scheme.rotate else None, *made[:5],
        made.key_order if scheme.mixed else made.key_codes,
        *((made.key_grids,) * 2 if metric is None else (metric.contiguous(), notes)),
        int(counted is not None), kv_heads, capacity, position,
        scheme.key_bits, scheme.value_bits, REFITS * scheme.refit, int(scheme.stretch),
        dim, group, tier_size(dim) * scheme.mixed, scheme.keys_per_channel, scheme.rotate, metric is not None,
    )  # fmt: skip
    return made


def _run(kernel: Any, grid: tuple[int, ...], device: torch.device, warps: int, *arguments: Any) -> None:
    # Triton launches on the current device, wherever the tensors are.
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _run(kernel, grid, device, warps, *arguments)
    kernel.run(*arguments, grid=grid, warmup=False, num_warps=warps, **OPTIONS)


def _splits_wanted(device: torch.device, streams: int) -> int:
    """Enough to fill the device just once. A large batch cannot do that evenly, so it gets several rounds."""
    room = _multiprocessors(device) * PROGRAMS_AN_SM
    return room // streams if 8 * streams <= room else ceil_div(4 * room, streams)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@cache
def _placeholder(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def _readable(rows: Tensor) -> Tensor:
    return rows.view(torch.int8) if rows.itemsize == 1 else rows


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
