"""`llamacpp`: the size and rounding of llama.cpp's q8_0 and q4_0 caches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlens.caches.backend import Backend, Deployment, bucket_option, option
from kvlens.caches.layer import Grid, Layer
from kvlens.caches.tokenwise import TokenStore, TokenwiseLayer
from kvlens.errors import InputError
from kvlens.geometry import Geometry, LayerShape
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.quantize import to_half
from kvlens.units import round_up

BLOCK = 32  # neighbouring channels of one token that share a float16 scale
SMALLEST_ROTATION = 64


@dataclass(frozen=True)
class Llamacpp(Backend):
    """Each block of 32 channels is rounded onto a grid that has a scale and no zero point.

    Every token is quantized as it arrives, and attends to its own quantized key and value.
    """

    name = "llamacpp"
    summary = "The size and rounding of llama.cpp's q8_0 and q4_0 caches"
    widths = (8, 4)
    separate_widths = True

    rotate: bool = option(True, "llama.cpp's Hadamard rotation, for head sizes that are a multiple of 64")
    bucket: int = bucket_option(1)  # a step dequantizes every token, beside which a copy costs little

    def check_model(self, geometry: Geometry, model_identity: str | None) -> None:
        sizes = (size for shape in geometry.attention_layers for size in (shape.key_dim, shape.value_dim))
        if unfit := next((size for size in sizes if size % BLOCK), None):
            raise InputError(
                f"llama.cpp quantizes a cache only if the head size is a multiple of {BLOCK}, and this "
                f"model's is {unfit}. Use packed, which takes any size."
            )

    def deployment(self) -> Deployment:
        flags = f"-ctk q{self.bits.keys}_0 -ctv q{self.bits.values}_0 -fa on"
        return Deployment("llama.cpp", flags if self.rotate else f"{flags} with LLAMA_ATTN_ROT_DISABLE=1")

    def notes(self, prompt_ids: Sequence[int] = ()) -> list[str]:
        caveat = "llama.cpp also reads the prompt through its quantized cache, so its KL can be higher."
        return [f"{self.deployment().note()} {caveat}"]

    def make_layer(self, shape: LayerShape) -> Layer:
        # llama.cpp rotates keys in the largest blocks that divide a head, and values in the smallest.
        keys = BlockStore(self.bits.keys, self._rotation(shape.key_dim, shape.key_dim), self.bucket)
        values = BlockStore(self.bits.values, self._rotation(shape.value_dim, SMALLEST_ROTATION), self.bucket)
        return TokenwiseLayer(keys, values)

    def _rotation(self, head_size: int, largest_block: int) -> int | None:
        return largest_block if self.rotate and head_size % SMALLEST_ROTATION == 0 else None

    def predict_bytes(self, shape: LayerShape, batch: int, tokens: int, itemsize: int) -> int:
        head_bytes = sum(
            size // BLOCK * (BLOCK * bits // 8 + 2)
            for size, bits in zip((shape.key_dim, shape.value_dim), self.bits, strict=True)
        )
        return batch * round_up(tokens, self.bucket) * shape.kv_heads * head_bytes


def quantize(states: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """states [..., size], float32 -> codes [..., size * bits / 8] and scales [..., size / 32]."""
    blocks = states.unflatten(-1, (-1, BLOCK))
    if bits == 8:
        scales = blocks.abs().amax(-1, keepdim=True) / 127
    else:  # the largest value, whatever its sign, lands on -8: the one level that has no opposite
        scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    scaled = (blocks * scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)).flatten(-2)
    if bits == 8:
        codes = ((2 * scaled).trunc_() - scaled.trunc()).to(torch.int8)  # a half rounds away from zero
    else:
        low, high = (scaled + 8.5).clamp_(0, 15).to(torch.uint8).chunk(2, dim=-1)
        codes = low | high << 4
    return codes, to_half(scales[..., 0])


def dequantize(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1).view(torch.int8).sub_(8)
    return codes.float().unflatten(-1, (-1, BLOCK)).mul_(scales.float()[..., None]).flatten(-2)


class BlockStore(TokenStore):
    def __init__(self, bits: int, rotation_block: int | None, bucket: int) -> None:
        super().__init__(bucket)
        self.bits, self.rotation_block = bits, rotation_block

    def encode(self, states: Tensor) -> tuple[Tensor, ...]:
        return quantize(self._rotated(states), self.bits)

    def decode(self, *parts: Tensor) -> Tensor:
        """llama.cpp rotates the query and attention's output, which comes to the same as rotating back."""
        return self._rotated(dequantize(parts[0], parts[1], self.bits))

    def _rotated(self, states: Tensor) -> Tensor:
        if self.rotation_block is None:
            return states
        return states @ hadamard(states.shape[-1], states.device, self.rotation_block)  # its own inverse

    def grid_of(self, head: int, token: int, channel: int) -> Grid:
        scales, start = self.buffers[1].used[0, head, token], channel // BLOCK * BLOCK
        codes = torch.arange(-8, 8) if self.bits == 4 else torch.arange(-127, 128)
        return Grid(
            f"channels {start} to {start + BLOCK - 1}",
            (head, token, slice(start, start + BLOCK)),
            (float(scales[channel // BLOCK]) * codes).sort().values,
            self.bits,
            hadamard(len(scales) * BLOCK, "cpu", self.rotation_block) if self.rotation_block else None,
        )
