"""The device that a model runs on, the memory that it has, and the libraries."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil
import torch

import kvlens
from kvlens.errors import InputError

DEVICES = ("auto", "cpu", "cuda", "mps")


def choose_device(name: str = "auto") -> torch.device:
    name = name.strip().lower()
    if name not in DEVICES:
        raise InputError(f"Unknown device {name!r}. Choose from {', '.join(DEVICES)}.")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not getattr(torch, name).is_available():
        raise InputError(f"torch finds no {name.upper()} device here. Use the device cpu.")
    return torch.device(name)


def compute_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32 if device.type == "cpu" else torch.float16


def memory_need(parameters: int) -> int:
    """The most that the weights can take on the device that would be chosen."""
    return parameters * compute_dtype(choose_device()).itemsize


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return sum(
            torch.cuda.mem_get_info(index)[0]
            + torch.cuda.memory_reserved(index)
            - torch.cuda.memory_allocated(index)
            for index in range(torch.cuda.device_count())
        )
    available = psutil.virtual_memory().available
    # In a container, as on a Space, psutil reports the host's memory.
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return int(available)


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock can be read."""
    if device.type == "cuda":
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
    elif device.type == "mps":
        torch.mps.synchronize()


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def installed_versions() -> dict[str, str]:
    versions = {"kvlens": kvlens.__version__}
    for package in ("torch", "transformers", "optimum-quanto", "hqq", "numba"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions
