"""Random attention problems in the stored layout, for the self-check and the property tests."""

import torch
from torch import Tensor

from kvlens.kernels.bitpack import pack
from kvlens.kernels.hadamard import hadamard
from kvlens.kernels.layout import MASKED, Blocks, Rows, Scoring

Case = tuple[Tensor, Rows, Blocks | None, Scoring]
SPARE = 2  # capacity past the count, filled with numbers that a kernel must not read


def random_case(
    seed: int,
    device: torch.device | str = "cpu",
    *,
    bits: tuple[int, int] | None = None,
    row_dtype: torch.dtype = torch.float16,
    batch: int = 2,
    kv_heads: int = 2,
    share: int = 3,
    dim: int = 48,
    row_count: int = 37,
    block_count: int = 3,
    group: int = 32,
    sinks: int = 2,
    keys_per_channel: bool = True,
    mixed: bool = True,
    rotate: bool = True,
    masked: bool = False,
    softcap: float | None = None,
    first: int = 0,
) -> Case:
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype).to(device)

    def codes(width: int, rows: int, columns: int) -> Tensor:
        shape = (batch, kv_heads, block_count + SPARE, rows, columns)
        return pack(torch.randint(2**width, shape, generator=generator), width).to(device)

    def grids(width: int, size: int) -> Tensor:
        scale = (1 + normal(batch, kv_heads, block_count + SPARE, size).abs()) / 2**width
        return torch.stack([scale, -scale * 2 ** (width - 1)], dim=3).half()

    blocks, start = None, 0
    if bits is not None:
        lengths = torch.full((block_count + SPARE,), group)
        lengths[0] -= 5  # as a crop leaves it
        start = int(lengths[:block_count].sum())
        sink_positions = torch.arange(sinks) + torch.arange(batch)[:, None]
        sink_positions[1:, -1:] = -1
        order = normal(batch, kv_heads, block_count + SPARE, dim).argsort(-1)
        blocks = Blocks(
            codes(bits[0], dim, group),
            grids(bits[0], dim if keys_per_channel else group),
            codes(bits[1], group, dim),
            grids(bits[1], group),
            order.to(torch.uint8) if mixed and keys_per_channel and bits[0] < 8 else None,
            torch.stack([lengths.cumsum(0) - lengths, lengths], dim=1)[None, None].to(device, torch.int32),
            block_count,
            *bits,
            keys_per_channel,
            hadamard(dim, device) if rotate else None,
            normal(batch, kv_heads, sinks, dim, dtype=torch.float16),
            normal(batch, kv_heads, sinks, dim, dtype=torch.float16),
            sink_positions.to(device, torch.int32),
        )
    keys, values = (normal(batch, kv_heads, row_count + SPARE, dim, dtype=row_dtype) for _ in range(2))
    scales = 0.5 + normal(2, kv_heads).abs() if row_dtype.itemsize == 1 else None
    first = min(first, start + row_count - 1)
    bias = None
    if masked:
        bias = normal(batch, kv_heads * share if seed % 2 else 1, 1, start + row_count - first)
        bias = bias.masked_fill(bias > 0.5, MASKED)
    query = normal(batch, kv_heads * share, 1, dim)
    return (
        query,
        Rows(keys, values, row_count, start, scales),
        blocks,
        Scoring(dim**-0.5, softcap, first, bias),
    )
