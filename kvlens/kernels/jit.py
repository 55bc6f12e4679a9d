"""numba set-up shared by the CPU kernels: the disk cache, the threads and the lock."""

import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch

from kvlens.folders import cache_folder

# numba's fallback threading layer aborts the process when two threads enter it at once.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

# This call also starts the thread pool, which code loaded from the disk cache expects to find.
_torch_threads = torch.get_num_threads()
_POOL_SIZE = numba.get_num_threads()
torch.set_num_threads(_torch_threads)  # starting the pool resets the OpenMP setting that torch shares


def _cache_directory() -> str:
    # numba notices only changes to a function's own file, and our kernels span several.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return str(cache_folder() / "kernels" / hashlib.sha256(sources).hexdigest()[:16])


_CACHE_DIRECTORY = _cache_directory()


def worker_count() -> int:
    """The kernels follow torch's thread setting."""
    return min(torch.get_num_threads(), _POOL_SIZE)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def kernel(*, parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile an entry point on first use, and keep the machine code on disk."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        users_directory, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_DIRECTORY
        try:
            return numba.njit(cache=True, nogil=True, parallel=parallel, error_model="numpy")(function)
        finally:
            numba.config.CACHE_DIR = users_directory

    return compile_lazily
