"""Writing a loop out for each format and count of vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvlens.kernels.simd import I64


def offset(builder: ir.IRBuilder, base: ir.Value, *terms: tuple[Any, ...]) -> ir.Value:
    """base + the sum of each term's product."""
    for term in terms:
        product = I64(1)
        for factor in term:
            product = builder.mul(product, I64(factor) if isinstance(factor, int) else factor)
        base = builder.add(base, product)
    return base


@contextmanager
def loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    with cgutils.for_range_slice(builder, start, stop, I64(step)) as (index, _):
        yield index


def for_every_case(emit_case: Callable[..., None], formats: tuple[int, ...], most: int) -> Any:
    """An intrinsic that jumps to the loop written for its format and count of vectors."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(offset(builder, arguments[1], (arguments[0], 8)), done)
        for form in formats:
            for count in range(1, most + 1):
                case = builder.append_basic_block()
                switch.add_case(I64(form * 8 + count), case)
                builder.position_at_end(case)
                emit_case(builder, form, count, *arguments[2:])
                builder.branch(done)
        builder.position_at_end(done)

    signature = types.void(*[types.int64] * 9)
    return intrinsic(
        lambda typing, form, count, a, b, matrix, rows, columns, out, out_stride: (signature, generate)
    )
