"""The peak of the memory that a piece of work allocates."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler prints a line at each start and stop


def peak_allocated(work: Callable[[], object], device: torch.device) -> int | None:
    """Bytes at the highest point of `work`, above what was allocated before it.

    On a CPU this adds up the allocations and frees that torch's allocator reports to its profiler, on
    this thread. That takes in the scratch memory inside torch's operators and our kernels. `work` must
    allocate whatever it frees, since the size of an older block is not reported.
    """
    if device.type == "cuda":
        devices = range(torch.cuda.device_count())
        before = sum(map(torch.cuda.memory_allocated, devices))
        for index in devices:
            torch.cuda.reset_peak_memory_stats(index)
        work()
        return sum(map(torch.cuda.max_memory_allocated, devices)) - before
    if device.type != "cpu":  # MPS keeps no peak
        work()
        return None
    profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    with profile:
        torch.autograd._enable_record_function(False)  # allocations only: operators would slow it tenfold
        try:
            work()
        finally:
            torch.autograd._enable_record_function(True)
    results: Any = profile.kineto_results
    events = [event for event in results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


def prepare_profiler() -> None:
    """Call on the thread that imported torch if another will measure, or the profiler logs an error."""
    peak_allocated(lambda: None, torch.device("cpu"))
