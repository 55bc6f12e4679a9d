"""Chooses the code that turns rows into blocks. A kernel is used only after it has matched the torch path."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from kvlens.errors import first_line
from kvlens.kernels import attention, quantize
from kvlens.kernels.focus import metric_of
from kvlens.kernels.gpu import checked as gpu
from kvlens.kernels.layout import RANK
from kvlens.kernels.quantize import Coded, Scheme

_log = logging.getLogger(__name__)


def quantizer(device: torch.device, key_dim: int, value_dim: int, scheme: Scheme) -> Callable[..., Coded]:
    """`quantize.quantize_blocks`, or a kernel that does the same."""
    if device.type != "cpu" or gpu.serves(device):
        return gpu.quantizer(device, key_dim, value_dim, scheme)
    kernels = attention.fused_kernel(device).module
    return _on_cpu() if kernels and kernels.supports(key_dim, value_dim) else quantize.quantize_blocks


@cache
def _on_cpu() -> Callable[..., Coded]:
    try:
        from kvlens.kernels import flush

        states = torch.randn(2, 1, 2, 32, 32, generator=torch.Generator().manual_seed(0)).half()
        scheme = Scheme(4, 2, 16, keys_per_channel=True, mixed=True, rotate=True, refit=True, stretch=True)
        metric = metric_of(states[0, :, :, : RANK + 1])
        found, expected = (
            path.quantize_blocks(states[0], states[1], None, 0, scheme, metric) for path in (flush, quantize)
        )
        for ours, theirs in zip(found, expected, strict=True):
            # A number halfway between two levels may go to either.
            if (ours != theirs).float().mean() > 0.02:
                raise ValueError("it failed its self-check")
    except Exception as error:  # a compiler can fail in any way, and the torch path always works
        _log.warning("The numba flush is not used (%s). Using the slower torch path.", first_line(error))
        return quantize.quantize_blocks
    return flush.quantize_blocks
