"""Single floats of each stored format. They are rounded bit for bit as `quantize.saturate` rounds."""

import numpy as np

from kvlens.kernels.jit import helper
from kvlens.kernels.products import E4M3, FLOAT16, FLOAT32
from kvlens.kernels.quantize import HALF_MAX
from kvlens.kernels.simd import bits_of, float_of, float_of_half, floats, octets, shorts


@helper
def _narrowed(x: float, exponent_bits: int, mantissa_bits: int, largest: float) -> int:
    bias, dropped = (1 << (exponent_bits - 1)) - 1, 23 - mantissa_bits
    sign = (bits_of(x) < 0) << (exponent_bits + mantissa_bits)
    if np.isnan(x):
        return (1 << (exponent_bits + mantissa_bits)) - 1
    size = np.float32(min(abs(x), largest))
    if size * (1 << (bias - 1)) < 1:  # below the smallest exponent, the steps are even
        return sign | int(np.rint(size * (1 << (bias - 1 + mantissa_bits))))
    bits = bits_of(size) - ((127 - bias) << 23)
    bits += (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)  # a tie goes to the even neighbour
    return sign | (bits >> dropped)


@helper
def store_float(form: int, base: int, index: int, x: float) -> None:
    if form == FLOAT32:
        floats(base)[index] = x
    elif form == FLOAT16:
        shorts(base)[index] = _narrowed(x, 5, 10, HALF_MAX)
    elif form == E4M3:
        octets(base)[index] = _narrowed(x, 4, 3, 448.0)
    else:
        octets(base)[index] = _narrowed(x, 5, 2, 57344.0)


@helper
def load_float(form: int, base: int, index: int) -> float:
    """A finite float32, float16 or E4M3."""
    if form == FLOAT32:
        return floats(base)[index]
    if form == FLOAT16:
        return float_of_half(shorts(base)[index])
    bits = np.int64(octets(base)[index])  # moved into place, and then the exponent's bias is corrected
    return float_of((bits & 0x80) << 24 | (bits & 0x7F) << 20) * np.float32(2.0**120)
