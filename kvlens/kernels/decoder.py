"""A Llama-shaped decode step: 16-bit weights, float32 arithmetic.

A step is limited by reading the weights, so each is read once, in the form that it is stored in.
"""

from typing import Any

import numpy as np
from numba import prange

from kvlens.kernels.attention.cpu import attend_jobs
from kvlens.kernels.jit import helper, kernel
from kvlens.kernels.products import dot_rows
from kvlens.kernels.simd import LANES, exp, floats, load, maximum, splat, store, total

ROWS_A_TILE = 32  # of a weight matrix: they stay in the processor's cache while a batch uses them

# Addresses of one layer's weights; 0 where the layer has none. Norms and biases are float32.
LAYER_FIELDS = (
    "attention_norm", "qkv", "qkv_bias", "query_norm", "key_norm", "out", "out_bias",
    "mlp_norm", "gate_up", "gate_up_bias", "down", "down_bias",
)  # fmt: skip
LAYER = np.dtype([(name, "i8") for name in LAYER_FIELDS])

# Sizes, then the addresses of one step's float32 buffers, each [batch, ...].
STEP = np.dtype(
    [("epsilon", "f8")]
    + [(name, "i8") for name in ("format", "itemsize", "width", "inner", "heads", "kv_heads", "head_dim")]
    + [(name, "i8") for name in ("rotary_dim", "vocabulary", "batch", "workers")]
    + [(name, "i8") for name in ("cos", "sin", "hidden", "qkv", "attended", "narrow", "wide", "logits")]
)


@kernel(parallel=True)
def _project_rows(
    form: int, itemsize: int, batch: int, x: int, weight: int, rows: int, columns: int, out: int, workers: int
) -> None:
    tiles = (rows + ROWS_A_TILE - 1) // ROWS_A_TILE
    for worker in prange(workers):
        for tile in range(tiles * np.int64(worker) // workers, tiles * (np.int64(worker) + 1) // workers):
            row = tile * ROWS_A_TILE
            count = min(ROWS_A_TILE, rows - row)
            dot_rows(form, batch, x, weight + row * columns * itemsize, count, columns, out + 4 * row, rows)


@helper
def _add(target: int, source: int, count: int) -> None:
    for i in range(0, 4 * count, 4 * LANES):
        store(target + i, load(target + i) + load(source + i))


@helper
def _rms_norm(x: int, weight: int, size: int, epsilon: float, out: int) -> None:
    squares = splat(0.0)
    for i in range(0, 4 * size, 4 * LANES):
        squares = squares + load(x + i) * load(x + i)
    factor = splat(1.0 / np.sqrt(total(squares) / size + epsilon))
    for i in range(0, 4 * size, 4 * LANES):
        store(out + i, load(weight + i) * (load(x + i) * factor))


@helper
def _rotate(x: int, cos: int, sin: int, rotary_dim: int) -> None:
    """RoPE: channel i and channel i + rotary_dim / 2 turn as a pair."""
    head, half = floats(x), rotary_dim // 2
    for i in range(half):
        first, second = head[i], head[i + half]
        head[i] = first * floats(cos)[i] - second * floats(sin)[i]
        head[i + half] = second * floats(cos)[i] + first * floats(sin)[i]


@helper
def _run_stage(step: Any, layers: Any, stage: int) -> None:
    """Everything between two attentions: the rest of layer `stage - 1`, then layer `stage` up to its
    queries, keys and values. The last of `layers` holds the final norm and, as `qkv`, the output head."""
    batch, width, inner = step.batch, step.width, step.inner

    def project(x: int, weight: int, bias: int, rows: int, columns: int, out: int) -> None:
        _project_rows(step.format, step.itemsize, batch, x, weight, rows, columns, out, step.workers)
        for b in range(batch if bias else 0):
            _add(out + 4 * b * rows, bias, rows)

    def normalize_hidden(weight: int) -> None:
        for b in range(batch):
            _rms_norm(step.hidden + 4 * b * width, weight, width, step.epsilon, step.narrow + 4 * b * width)

    if stage > 0:
        layer = layers[stage - 1]
        project(step.attended, layer.out, layer.out_bias, width, step.heads * step.head_dim, step.narrow)
        _add(step.hidden, step.narrow, batch * width)
        normalize_hidden(layer.mlp_norm)
        project(step.narrow, layer.gate_up, layer.gate_up_bias, 2 * inner, width, step.wide)
        for b in range(batch):  # silu(gate) * up, packed to the front of the same buffer
            for i in range(0, inner, LANES):
                gate, up = (
                    load(step.wide + 4 * (2 * b * inner + i)),
                    load(step.wide + 4 * ((2 * b + 1) * inner + i)),
                )
                sigmoid = splat(1.0) / (splat(1.0) + exp(splat(0.0) - maximum(splat(-80.0), gate)))
                store(step.wide + 4 * (b * inner + i), gate * sigmoid * up)
        project(step.wide, layer.down, layer.down_bias, width, inner, step.narrow)
        _add(step.hidden, step.narrow, batch * width)

    layer = layers[stage]
    normalize_hidden(layer.attention_norm)
    if stage == len(layers) - 1:
        project(step.narrow, layer.qkv, layer.qkv_bias, step.vocabulary, width, step.logits)
        return
    all_heads = step.heads + 2 * step.kv_heads
    project(step.narrow, layer.qkv, layer.qkv_bias, all_heads * step.head_dim, width, step.qkv)
    for b in range(batch):
        for head in range(step.heads + step.kv_heads):
            at = step.qkv + 4 * (b * all_heads + head) * step.head_dim
            if layer.query_norm:
                _rms_norm(
                    at,
                    layer.query_norm if head < step.heads else layer.key_norm,
                    step.head_dim,
                    step.epsilon,
                    at,
                )
            _rotate(
                at, step.cos + 4 * b * step.rotary_dim, step.sin + 4 * b * step.rotary_dim, step.rotary_dim
            )


@kernel()
def run_stages(steps: Any, layers: Any, jobs: Any, first: int, end: int) -> None:
    """Those stages, each followed by the attention of its layer's `jobs` [layers, caches].

    From 0 to `len(layers)` it is a whole step. A cache that has no job is attended to between two calls.
    """
    for stage in range(first, end):
        _run_stage(steps[0], layers, stage)
        if stage < len(jobs):
            attend_jobs(jobs[stage])
