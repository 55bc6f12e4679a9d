"""How serving engines store a token: each number as a float, or as `scale * level[code] + zero`.

An engine's file adds only its rules for rounding.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from kvlens.caches.backend import Backend, bucket_option
from kvlens.caches.fused import FusedLayer
from kvlens.caches.layer import Grid, Layer
from kvlens.caches.tokenwise import TokenStore, TokenwiseLayer
from kvlens.geometry import LayerShape
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.quantize import saturate
from kvlens.units import round_up


@dataclass(frozen=True)
class Rotation:
    """A Hadamard rotation in blocks of channels, after flipping the signs of some."""

    block: int
    signs: tuple[float, ...] = (1.0,)  # repeated along the head


@cache
def rotation_matrix(rotation: Rotation, dim: int, device: torch.device | str = "cpu") -> Tensor:
    """Orthogonal, [dim, dim]. States are multiplied by it before rounding, and by its transpose after."""
    with torch.inference_mode(False):  # shared by callers inside and outside inference mode
        signs = torch.tensor(rotation.signs, device=device).repeat(dim // len(rotation.signs))
        return signs[:, None] * hadamard(dim, device, rotation.block)


@dataclass(frozen=True)
class Floats:
    """Each number is rounded to a narrower float, with no scale."""

    dtype: torch.dtype

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def head_bytes(self, dim: int) -> int:
        return dim * self.dtype.itemsize

    def make_store(self, bucket: int) -> TokenStore:
        return FloatStore(self.dtype, bucket)


@dataclass(frozen=True)
class Coded(ABC):
    """Each run of neighbouring channels of a token shares a scale, and perhaps a zero."""

    has_zero: ClassVar[bool] = False
    scale_dtype: ClassVar[torch.dtype] = torch.float16  # the zero's too

    bits: int
    run: int
    rotation: Rotation | None = None

    @abstractmethod
    def round(self, runs: Tensor) -> tuple[Tensor, ...]:
        """[..., run] in float32 -> codes [..., run], scales [..., 1] and, if it has them, zeros [..., 1]."""

    def level(self, codes: Tensor) -> Tensor:
        """What uint8 codes stand for, before the scale and the zero."""
        return codes.float()

    def levels(self) -> Tensor:
        return self.level(torch.arange(2**self.bits).to(torch.uint8))

    def head_bytes(self, dim: int) -> int:
        return dim * self.bits // 8 + dim // self.run * (1 + self.has_zero) * self.scale_dtype.itemsize

    def make_store(self, bucket: int) -> TokenStore:
        return CodedStore(self, bucket)


Format = Floats | Coded


@dataclass(frozen=True)
class EngineBackend(Backend):
    """A serving engine's cache. No token stays exact: a new one attends to its own rounded key and value."""

    bucket: int = bucket_option(1)

    @abstractmethod
    def formats(self, shape: LayerShape) -> tuple[Format, Format]:
        """Of the keys, and of the values."""

    def make_layer(self, shape: LayerShape) -> Layer:
        keys, values = self.formats(shape)
        if isinstance(keys, Floats) and keys == values:
            return FusedLayer(keys.dtype, self.bucket)
        return TokenwiseLayer(keys.make_store(self.bucket), values.make_store(self.bucket))

    def predict_bytes(self, shape: LayerShape, batch: int, tokens: int, itemsize: int) -> int:
        keys, values = self.formats(shape)
        head_bytes = keys.head_bytes(shape.key_dim) + values.head_bytes(shape.value_dim)
        return batch * round_up(tokens, self.bucket) * shape.kv_heads * head_bytes


class FloatStore(TokenStore):
    def __init__(self, dtype: torch.dtype, bucket: int) -> None:
        super().__init__(bucket)
        self.dtype = dtype

    def encode(self, states: Tensor) -> tuple[Tensor, ...]:
        return (saturate(states, self.dtype),)

    def decode(self, *parts: Tensor) -> Tensor:
        return parts[0].float()

    def grid_of(self, head: int, token: int, channel: int) -> Grid | None:
        if self.dtype.itemsize > 1:
            return None
        levels = torch.arange(256, dtype=torch.uint8).view(self.dtype).float()
        low, high = self.buffers[0].used[0, head, token].float().cpu().aminmax()
        return Grid("all channels", (head, token), levels[(levels >= low) & (levels <= high)].unique(), 8)


class CodedStore(TokenStore):
    """Holds packed codes [..., dim * bits / 8], then scales and perhaps zeros, [..., dim / run]."""

    def __init__(self, format: Coded, bucket: int) -> None:
        super().__init__(bucket)
        self.format = format

    def encode(self, states: Tensor) -> tuple[Tensor, ...]:
        format = self.format
        if format.rotation:
            states = states @ rotation_matrix(format.rotation, states.shape[-1], states.device)
        codes, *grids = format.round(states.unflatten(-1, (-1, format.run)))
        packed = pack_channels(codes.flatten(-2).to(torch.uint8), format.bits)
        return packed, *(saturate(part[..., 0], format.scale_dtype) for part in grids)

    def decode(self, *parts: Tensor) -> Tensor:
        """Engines rotate the query and attention's output, which comes to the same as rotating back."""
        format, (packed, scales, *zeros) = self.format, parts
        runs = format.level(unpack_channels(packed, format.bits)).unflatten(-1, (-1, format.run))
        runs *= scales.float()[..., None]
        if zeros:
            runs += zeros[0].float()[..., None]
        states = runs.flatten(-2)
        if format.rotation:
            states = states @ rotation_matrix(format.rotation, states.shape[-1], states.device).mT
        return states

    def grid_of(self, head: int, token: int, channel: int) -> Grid:
        format, run = self.format, channel // self.format.run
        scales, *zeros = (buffer.used[0, head, token].float().cpu() for buffer in self.buffers[1:])
        levels = scales[run] * format.levels() + (zeros[0][run] if zeros else 0)
        return Grid(
            f"channels {run * format.run} to {(run + 1) * format.run - 1}",
            (head, token, slice(run * format.run, (run + 1) * format.run)),
            levels.sort().values,
            format.bits,
            rotation_matrix(format.rotation, len(scales) * format.run) if format.rotation else None,
        )


def pack_channels(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., dim] -> [..., dim * bits / 8].

    Codes are cut into planes whose widths divide a byte, the low bits first: 5 bits are 4 + 1. In a plane
    of n bytes, byte j holds channels j, j + n, j + 2n..., so that one shift unpacks n neighbours.
    """
    planes = []
    for low_bit, width in _planes(bits):
        parts = ((codes >> low_bit) & (2**width - 1)).unflatten(-1, (8 // width, -1))
        planes.append((parts << _shifts(width, codes.device)).sum(-2, dtype=torch.uint8))
    return torch.cat(planes, dim=-1)


def unpack_channels(packed: Tensor, bits: int) -> Tensor:
    bytes_a_bit = packed.shape[-1] // bits
    codes = packed.new_zeros(*packed.shape[:-1], 8 * bytes_a_bit)
    for low_bit, width in _planes(bits):
        plane = packed.narrow(-1, low_bit * bytes_a_bit, width * bytes_a_bit)[..., None, :]
        codes |= ((plane >> _shifts(width, packed.device)) & (2**width - 1)).flatten(-2) << low_bit
    return codes


def _planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's lowest bit, and its width."""
    return [(bits - bits % (2 * width), width) for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]


def reciprocal(scales: Tensor) -> Tensor:
    """1 / scale, and 0 for a scale of 0."""
    return scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)


def round_half_away(x: Tensor) -> Tensor:
    """As C's roundf. torch.round sends a half to the even side."""
    return (2 * x).trunc_() - x.trunc()


def nearest_level(x: Tensor, levels: Tensor) -> Tensor:
    """Indices into rising levels. A tie goes to the higher."""
    return torch.bucketize(x.contiguous(), (levels[1:] + levels[:-1]) / 2, right=True)
