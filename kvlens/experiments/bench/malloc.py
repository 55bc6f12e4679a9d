"""Settings under which glibc's malloc holds little more than is allocated.

torch asks for aligned blocks, and malloc cuts a sliver off each. By default it keeps those slivers for
quick reuse, where they stop freed blocks from joining up, and a process whose cache is copied at each
step grows to several times what it holds. Handing every freed block back to the system cures that
wholly, but slows just those caches, which would flatter the others: it is done only while memory is measured.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvlens.units import GIB, KIB, MIB

_SETTINGS = {"tcache_count": 0, "mxfast": 0, "mmap_threshold": 32 * MIB, "trim_threshold": GIB}
TIDY_MALLOC = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={to}" for name, to in _SETTINGS.items())}
_M_MMAP_THRESHOLD = -3  # from malloc.h: blocks this large come from the system, and go straight back


def is_tidy() -> bool:
    return TIDY_MALLOC.items() <= os.environ.items() and platform.libc_ver()[0] == "glibc"


@contextmanager
def handing_blocks_back() -> Iterator[None]:
    """The profiler's own records would scatter the heap. A process that is not ours is left as it is."""
    mallopt = ctypes.CDLL(None).mallopt if is_tidy() else lambda option, value: None
    mallopt(_M_MMAP_THRESHOLD, 128 * KIB)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, _SETTINGS["mmap_threshold"])


def restart_with_tidy_malloc() -> None:
    """glibc reads them only when a program starts, so the command starts over, in the same process."""
    program, *arguments = sys.orig_argv[-len(sys.argv) :]
    is_the_command = Path(program).name == "kvlens" and arguments == sys.argv[1:]  # not a host of ours
    has_own_settings = "GLIBC_TUNABLES" in os.environ or "MALLOC_MMAP_THRESHOLD_" in os.environ
    if is_the_command and not has_own_settings and platform.libc_ver()[0] == "glibc":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | TIDY_MALLOC)
