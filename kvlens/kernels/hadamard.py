"""The Hadamard rotation, which spreads an outlier evenly over all channels."""

from functools import cache

import torch
from torch import Tensor


@cache
def hadamard(size: int, device: torch.device | str = "cpu", largest_block: int = 256) -> Tensor:
    """An orthogonal, symmetric [size, size] matrix. A size like 80 gets five blocks of 16."""
    block = min(size & -size, largest_block)
    with torch.inference_mode(False):  # shared by callers inside and outside inference mode
        matrix = torch.ones(1, 1)
        while len(matrix) < block:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return torch.block_diag(*[matrix / block**0.5] * (size // block)).to(device, torch.float32)
