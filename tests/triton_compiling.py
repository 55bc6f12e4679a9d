"""Compiles the Triton kernels for a GPU that is not there, from the launches that the host code makes.

`python -m tests.triton_compiling` prints what the compiler made of each, as JSON. SM=86 sets the target.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvlens.kernels.examples import random_case
from kvlens.kernels.gpu import launch
from kvlens.kernels.layout import RANK
from kvlens.kernels.quantize import Scheme

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


class AbsentGpu:
    """As much of a driver as compiling needs. Triton keeps kernels by device, so each target is one."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def usual_dtype():
    return torch.bfloat16 if triton.runtime.driver.active.capability >= 80 else torch.float16


def attend(dtype=None, **options):
    query, *stored = random_case(0, **options)
    launch.attend(query.to(dtype or usual_dtype()), *stored)


def append(row_dtype, **options):
    query, rows, _, _ = random_case(0, row_dtype=row_dtype, share=1, **options)
    launch.append_token(rows, query.to(usual_dtype()), query.to(usual_dtype()))


def flush(scheme, dim, blocks=1, masked=False):
    states = torch.zeros(1, 2, blocks * scheme.group, dim, dtype=torch.float16)
    counted = torch.ones(1, blocks * scheme.group, dtype=torch.bool) if masked else None
    metric = torch.ones(1, 2, dim, RANK + 1) if scheme.queries else None
    launch.quantize_blocks(states, states, counted, blocks, scheme, metric)


def usual():
    """packed:4 at Mistral-7B's head size, with every count at 1, at 16 and at neither."""
    for count in (1, 16, 35):
        sizes = {"dim": 128, "batch": min(count, 2), "kv_heads": min(count, 2), "row_count": count}
        more = {"masked": count == 16, "softcap": count - 1, "first": count - 1, "sinks": count - 1}
        attend(bits=(4, 4), group=64, block_count=count, share=count, **sizes, **more)
        append(torch.float16, **sizes)
        flush(Scheme(4, 4, 64, *[True] * 6), 128, count, masked=count == 16)


def fp8():
    attend(row_dtype=torch.float8_e4m3fn, dim=128)
    append(torch.float8_e4m3fn, dim=128)


def unusual():
    """Too slow for every test run: `python -m tests.triton_compiling unusual`."""
    for dim, group, bits, per_channel in [
        (32, 16, (2, 2), True),
        (64, 64, (3, 3), True),
        (80, 32, (4, 2), True),
        (96, 128, (8, 8), False),
        (128, 64, (8, 8), True),
        (256, 256, (4, 4), True),
    ]:
        attend(torch.float16, bits=bits, dim=dim, group=group, keys_per_channel=per_channel)
        flush(Scheme(*bits, group, per_channel, per_channel and bits[0] < 8, per_channel, True), dim)
    attend(torch.float32, row_dtype=torch.float8_e5m2, dim=256)
    append(torch.float8_e5m2, dim=80)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([TOOLS / "cuobjdump", "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack,
        "tensor_core_products": len(re.findall(r"mma\.sync\S*\.f32\.f16\.f16\.f32", ptx)),
        "code_loads": sorted(set(re.findall(r"ld\.global\.L1::evict_first\S*?((?:\.v\d)?\.b\d+)", ptx))),
    }


def compile_all(capability, work):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    made = {}

    def compile_only(kernel, grid, device, warps, *arguments):
        compiled = kernel.warmup(*arguments, grid=grid, num_warps=warps, **launch.OPTIONS)
        made[compiled.hash] = compiled

    launch._run = compile_only
    work()
    return [describe(kernel) for kernel in made.values()]


if __name__ == "__main__":
    works = [globals()[name] for name in sys.argv[1:]] or [usual, fp8]
    targets = map(int, os.environ.get("SM", "75 80 90 120").split())
    found = {f"sm_{sm}": {work.__name__: compile_all(sm, work) for work in works} for sm in targets}
    print(json.dumps(found))
