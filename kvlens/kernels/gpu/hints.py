"""Hints that hide the wait for memory. They change no result, and the interpreter skips them."""

# Triton compiles this file, and reads annotations as part of its own language.
# ruff: noqa: ANN001, ANN201
# mypy: ignore-errors

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FETCH_BYTES = tl.constexpr(64)


@triton.jit
def prefetch(start, BYTES: tl.constexpr):
    """Have the L2 cache fetch these bytes, which takes no register."""
    if not INTERPRETED:
        for first in tl.static_range(0, BYTES, 32 * FETCH_BYTES):
            offsets = tl.minimum(first + tl.arange(0, 32) * FETCH_BYTES, BYTES - 1)
            addresses = start.to(tl.int64) + offsets
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
                "=r,l",
                [addresses],
                tl.int32,
                is_pure=False,
                pack=1,
            )


@triton.jit
def first_use(loaded):
    """Loaded float16s, untouched until here. Triton would otherwise move them between threads right after
    the load, and the loads that follow would not start until this one had arrived."""
    if not INTERPRETED:
        loaded = tl.inline_asm_elementwise(
            "mov.b16 $0, $1;", "=h,h", [loaded], tl.float16, is_pure=False, pack=1
        )
    return loaded
