"""Split-K decode attention: a program attends over one split of one KV head's tokens, for the query
heads that share it. A split is a run of blocks, a run of rows, or the sinks.

Products are float16 and sums float32. Whatever is rounded to float16 is first brought near 1.
"""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from kvlens.kernels.gpu.codes import CODE_UNIT, add_weighted_rows, column_order, load_rows, padded
from kvlens.kernels.gpu.hints import first_use, prefetch
from kvlens.kernels.gpu.softmax import HEADS, RECORD_TAIL, softmax_step, start_softmax, store_records

FLOAT16, E4M3, E5M2 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
MOST_SINKS = tl.constexpr(64)
ROW_TILE = tl.constexpr(16)

# Triton would otherwise compile again whenever one of these became 1, or a multiple of 16.
_CHANGING = """query bias query_batch_stride query_head_stride bias_batch_stride bias_head_stride has_bias
    has_scales first kv_heads share row_begin row_end row_start row_capacity rows_a_split block_splits
    tiles tiles_a_split block_capacity sinks""".split()  # noqa: SIM905


@triton.jit(do_not_specialize=_CHANGING)
def attend_splits(
    records, query, bias, keys, values, row_scales,
    key_codes, key_grids, value_codes, value_grids, key_order, spans, sink_keys, sink_values, sink_positions,
    scale, softcap, first, kv_heads, share, query_batch_stride, query_head_stride,
    has_bias, bias_batch_stride, bias_head_stride,
    has_scales, row_begin, row_end, row_start, row_capacity, rows_a_split,
    block_splits, tiles, tiles_a_split, block_capacity, sinks,
    DIM: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, TIER: tl.constexpr, PER_CHANNEL: tl.constexpr,
):  # fmt: skip
    """The grid is (batch * kv_heads, splits, sets of `HEADS` query heads). GROUP is 0 without blocks."""
    stream, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, kv_head = (tl.program_id(0) // kv_heads).to(tl.int64), tl.program_id(0) % kv_heads
    members = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[None, :]
    is_head = members < share
    members = tl.minimum(members, share - 1)  # spare columns repeat the last head, and are not stored
    heads = kv_head * share + members
    # The scratch memory ends with room for each set of queries, transposed.
    table = tl.num_programs(0).to(tl.int64) * share * tl.num_programs(1) * (DIM + RECORD_TAIL)
    table += (stream * tl.num_programs(2) + tl.program_id(2)) * (DIM * HEADS // 2)
    table = (records + table).to(tl.pointer_type(tl.float16))
    records += ((stream * share + members) * tl.num_programs(1) + split) * (DIM + RECORD_TAIL)
    bias_rows = bias + row * bias_batch_stride + heads.to(tl.int64) * bias_head_stride
    scoring = (softcap, first, has_bias, bias_rows)

    channels = tl.arange(0, padded(DIM))
    query_rows = query + row * query_batch_stride + heads * query_head_stride
    queries = tl.load(query_rows + channels[:, None], (channels < DIM)[:, None], 0).to(tl.float32)
    # A power of two, so that a 16-bit query stays exact.
    largest = tl.maximum(tl.max(tl.abs(queries), 0, keep_dims=True), 1e-30)
    query_unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2
    queries, scales = (queries * (1 / query_unit)).to(tl.float16), query_unit * scale

    exact_split = split - block_splits - tl.minimum(sinks, 1)
    if exact_split >= 0:
        key_scale = tl.load(row_scales + kv_head, has_scales != 0, 1.0)
        value_scale = tl.load(row_scales + kv_heads + kv_head, has_scales != 0, 1.0)
        begin, offset = row_begin + exact_split * rows_a_split, stream * row_capacity * DIM
        _attend_rows(
            records, is_head, queries, scales * key_scale, scoring,
            keys + offset, values + offset, value_scale, begin, tl.minimum(begin + rows_a_split, row_end),
            row_start, DIM, FORMAT, False,
        )  # fmt: skip
    elif GROUP > 0:
        if split == block_splits:
            _attend_rows(
                records, is_head, queries, scales, scoring,
                sink_keys + stream * sinks * DIM, sink_values + stream * sinks * DIM, 1.0, 0, sinks,
                sink_positions + row * sinks, DIM, FLOAT16, True,
            )  # fmt: skip
        else:
            # Each block orders its channels anew, and from this table one load gets a channel's heads.
            # Every split writes the same numbers.
            entries = table + channels[:, None] * HEADS + tl.arange(0, HEADS)[None, :]
            tl.store(entries, queries, (channels < DIM)[:, None])
            tl.debug_barrier()
            _attend_blocks(
                records, is_head, table, scales, scoring,
                key_codes, key_grids, value_codes, value_grids, key_order, spans, stream * block_capacity,
                split * tiles_a_split, tl.minimum((split + 1) * tiles_a_split, tiles),
                sink_positions + row * sinks, sinks,
                DIM, GROUP, TILE, KEY_BITS, VALUE_BITS, TIER, PER_CHANNEL,
            )  # fmt: skip


@triton.jit
def _as_float16(stored, FORMAT: tl.constexpr):
    """8-bit floats come as bytes, since sm_80 has no E4M3 type. E4M3 comes out 256 times too small."""
    if FORMAT == E5M2:
        stored = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    elif FORMAT == E4M3:
        stored = ((stored.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
    return stored


@triton.jit
def _attend_rows(
    records, is_head, queries, scales, scoring, keys, values, value_scale, begin, end, where,
    DIM: tl.constexpr, FORMAT: tl.constexpr, LISTED: tl.constexpr,
):  # fmt: skip
    """`where` points to the rows' positions if they are LISTED, and is otherwise the first row's."""
    UNIT: tl.constexpr = 256.0 if FORMAT == E4M3 else 1.0
    output, top, total = start_softmax(DIM)
    channels = tl.arange(0, padded(DIM))
    for start in range(begin, end, ROW_TILE):
        tokens = start + tl.arange(0, ROW_TILE)[:, None]
        offsets = tokens * DIM + channels[None, :]
        inside = (tokens < end) & (channels < DIM)[None, :]
        key_tile, value_tile = tl.load(keys + offsets, inside, 0), tl.load(values + offsets, inside, 0)
        if LISTED:
            positions = tl.load(where + tokens, tokens < end, -1)
        else:
            positions = tl.where(tokens < end, where + tokens, -1)
        scores = tl.dot(_as_float16(key_tile, FORMAT), queries) * (scales * UNIT)
        weights, fade, top, total = softmax_step(scores, positions, top, total, scoring)
        output = tl.dot(_as_float16(value_tile, FORMAT).T, weights.to(tl.float16), output * fade)
    store_records(records, is_head, output * (value_scale * UNIT), channels, top, total, DIM)


@triton.jit
def _attend_blocks(
    records, is_head, table, scales, scoring,
    key_codes, key_grids, value_codes, value_grids, key_order, spans, first_block, begin, end,
    sink_positions, sinks,
    DIM: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, TIER: tl.constexpr, PER_CHANNEL: tl.constexpr,
):  # fmt: skip
    """Tiles `begin` to `end`, of TILE tokens each. TIER is the size of the outer key tiers, or 0."""
    KEY_GRID: tl.constexpr = DIM if PER_CHANNEL else GROUP
    KEY_BYTES: tl.constexpr = DIM * GROUP * KEY_BITS // 8
    VALUE_BYTES: tl.constexpr = DIM * GROUP * VALUE_BITS // 8
    key_words = key_codes.to(tl.pointer_type(tl.uint32))
    value_words = value_codes.to(tl.pointer_type(tl.uint32))
    listed = tl.arange(0, MOST_SINKS)
    last_sink = tl.max(tl.load(sink_positions + listed, listed < sinks, -1), 0)
    slots = column_order(padded(TILE))
    output, top, total = start_softmax(DIM)
    zero_sum = tl.full([1, HEADS], 0, tl.float32)  # the values' zero points add the same to every channel

    for tile in range(begin, end):
        index, skipped = tile // (GROUP // TILE), tile % (GROUP // TILE) * TILE
        block = first_block + index
        # Every load is started before any is needed, so that their waits overlap.
        start, length = tl.load(spans + 2 * index) + skipped, tl.load(spans + 2 * index + 1) - skipped
        grid, order = key_grids + block * (2 * KEY_GRID), key_order + block * DIM
        words = key_words + block * (KEY_BYTES // 4) + skipped // 4
        tiers = ()
        for tier in tl.static_range(3 if TIER > 0 else 1):
            tiers += (_load_tier(words, grid, order, tier, DIM, GROUP, TILE, KEY_BITS, TIER, PER_CHANNEL),)
        words = value_words + (block * (GROUP // 8) + skipped // 8) * (VALUE_BITS * DIM // 4)
        coded_values = load_rows(words, VALUE_BITS, TILE, DIM, DIM // 4)
        tokens = skipped + slots % TILE
        value_grid = value_grids + block * (2 * GROUP) + tokens
        value_scale, value_zero = tl.load(value_grid), tl.load(value_grid + GROUP)
        if not PER_CHANNEL:
            key_scale, key_zero = tl.load(grid + tokens), tl.load(grid + GROUP + tokens)
        following = first_block + tl.minimum(tile + 1, end - 1) // (GROUP // TILE)
        prefetch(key_codes + following * KEY_BYTES, KEY_BYTES)
        prefetch(value_codes + following * VALUE_BYTES, VALUE_BYTES)
        prefetch(key_grids + following * (2 * KEY_GRID), 4 * KEY_GRID)
        prefetch(value_grids + following * (2 * GROUP), 4 * GROUP)
        if TIER > 0:
            prefetch(key_order + following * DIM, DIM)

        sums, zeros = tl.full([padded(TILE), HEADS], 0, tl.float32), tl.full([16, HEADS], 0, tl.float32)
        for tier in tl.static_range(3 if TIER > 0 else 1):
            coded_keys, channels, scale, zero = tiers[tier]
            scale, zero = first_use(scale), first_use(zero)
            queries = tl.load(table + channels.to(tl.int32)[:, None] * HEADS + tl.arange(0, HEADS)[None, :])
            sums = add_weighted_rows(sums, coded_keys, queries * scale[:, None])
            zeros = tl.dot(zero[None, :].broadcast_to(16, zero.shape[0]), queries, zeros)
        zeros = tl.max(zeros, 0, keep_dims=True)  # all its rows are the same
        if PER_CHANNEL:
            scores = sums * (scales * CODE_UNIT) + zeros * scales
        else:
            scores = (
                sums * (key_scale.to(tl.float32) * CODE_UNIT)[:, None] + zeros * key_zero[:, None]
            ) * scales

        hidden = tl.full([], 0, tl.uint64)  # a bit a slot: a sink stands in for its own
        if start <= last_sink:
            for sink in range(sinks):
                taken = tl.load(sink_positions + sink) - start
                hidden |= ((taken >= 0) & (taken < TILE)).to(tl.uint64) << (taken & 63).to(tl.uint64)
        slot = slots[:, None]
        used = (slot < tl.minimum(length, TILE)) & (hidden >> slot.to(tl.uint64) & 1 == 0)
        positions = tl.where(used, start + slot, -1)
        weights, fade, top, total = softmax_step(scores, positions, top, total, scoring)
        value_scale, value_zero = first_use(value_scale), first_use(value_zero)
        zero_sum = zero_sum * fade + tl.sum(weights * value_zero[:, None], 0, keep_dims=True)
        weights *= value_scale[:, None]
        peak = tl.maximum(tl.max(weights, 0, keep_dims=True), 1e-30)
        weights = (weights * (1 / peak)).to(tl.float16).reshape(padded(TILE) // 8, 8, HEADS)
        weights = weights.permute(1, 0, 2).reshape(padded(TILE), HEADS)  # back in the tokens' order
        sums = add_weighted_rows(tl.full(output.shape, 0, tl.float32), coded_values, weights)
        output = output * fade + sums * (peak * CODE_UNIT)
    store_records(records, is_head, output + zero_sum, column_order(padded(DIM)), top, total, DIM)


@triton.jit
def _load_tier(
    words, grid, order, INDEX: tl.constexpr, DIM: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    KEY_BITS: tl.constexpr, TIER: tl.constexpr, PER_CHANNEL: tl.constexpr,
):  # fmt: skip
    """The middle, wide or narrow tier of a tile's keys: its codes, and each row's channel, scale and zero."""
    ROWS: tl.constexpr = DIM - 2 * TIER if INDEX == 0 else TIER
    FIRST: tl.constexpr = TIER if INDEX == 0 else 0 if INDEX == 1 else DIM - TIER
    BITS: tl.constexpr = KEY_BITS + (INDEX == 1) - (INDEX == 2)
    BYTE_ROWS_ABOVE: tl.constexpr = 0 if INDEX == 1 else (FIRST * KEY_BITS + TIER) // 8
    index = tl.arange(0, padded(ROWS))
    rows = FIRST + (index if padded(ROWS) == ROWS else index % ROWS)
    channels = tl.load(order + rows) if TIER > 0 else rows
    if PER_CHANNEL:
        scale, zero = tl.load(grid + rows), tl.load(grid + DIM + rows, index < ROWS, 0)
    else:  # the token's scale and zero are applied to the sums
        scale, zero = tl.full([padded(ROWS)], 1, tl.float16), (index < ROWS).to(tl.float32).to(tl.float16)
    codes = load_rows(words + BYTE_ROWS_ABOVE * (GROUP // 4), BITS, ROWS, TILE, GROUP // 4)
    return codes, channels, scale, zero
