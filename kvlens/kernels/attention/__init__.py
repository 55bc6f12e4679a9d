"""Chooses the attention kernel for a call. A fused kernel is used only after it has matched the oracle."""

import importlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvlens.errors import first_line
from kvlens.kernels.attention import unfused
from kvlens.kernels.examples import Case, random_case
from kvlens.kernels.gpu import checked as gpu
from kvlens.kernels.layout import Blocks, Rows, Scoring

_FUSED = {"cpu": ("numba", "kvlens.kernels.attention.cpu")}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernel:
    name: str
    module: Any = None  # None stands for the torch path


def attend(query: Tensor, rows: Rows, blocks: Blocks | None, scoring: Scoring) -> tuple[Tensor, str]:
    """The output [batch, heads, queries, value_dim], and the name of the path that ran.

    The output is float32, except that the GPU kernel writes it straight in the query's dtype.
    """
    needs_cpu = scoring.sink_logits is not None or any(rows.codings)
    if query.shape[2] > 1 or (needs_cpu and gpu.serves(query.device)):
        return unfused.attend(query, rows, blocks, scoring), "torch"
    if gpu.serves(query.device):
        return gpu.attend(query, rows, blocks, scoring)
    kernel = fused_kernel(query.device)
    if kernel.module is None:
        return unfused.attend(query, rows, blocks, scoring), kernel.name
    if not kernel.module.supports(*rows.dims):
        name = f"torch (no {kernel.name} kernel for head size {query.shape[-1]})"
        return unfused.attend(query, rows, blocks, scoring), name
    return kernel.module.attend(query, rows, blocks, scoring), kernel.name


@cache
def fused_kernel(device: torch.device) -> Kernel:
    """Compiles the device's kernel, or loads it from disk, and checks it."""
    if gpu.serves(device):  # its simplest variant; each of the others is checked when it is first needed
        indexed = torch.empty(0, device=device).device
        fault = gpu.attention_fault(indexed, torch.float16, torch.float16, 64, 64, None)
        return Kernel(f"torch ({fault})") if fault else Kernel(gpu.NAME, gpu)
    if device.type not in _FUSED or os.environ.get("KVLENS_KERNELS") == "torch":
        return Kernel("torch")
    name, module_name = _FUSED[device.type]
    try:
        module = importlib.import_module(module_name)
        for case in _self_check_cases(device):
            torch.testing.assert_close(module.attend(*case), unfused.attend(*case), rtol=2e-3, atol=2e-3)
    except Exception as error:  # a compiler can fail in any way, and the torch path always works
        fault = (
            "failed its self-check"
            if isinstance(error, AssertionError)
            else f"did not load: {first_line(error)}"
        )
        _log.warning("The %s attention kernel %s. Using the slower torch path.", name, fault)
        return Kernel(f"torch ({name} {fault})")
    return Kernel(name, module)


def _self_check_cases(device: torch.device) -> Iterator[Case]:
    yield random_case(0, device, bits=(4, 3), masked=True)
    yield random_case(1, device, bits=(2, 8), softcap=5.0, first=40)
    for dtype in (torch.float16, torch.float8_e4m3fn, torch.float8_e5m2):
        yield random_case(2, device, row_dtype=dtype)
