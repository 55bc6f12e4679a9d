"""The default sweep from a cold start, and how a sweep's cost grows with its prompts.

python -m benchmarks.sweep [--quick]
"""

import argparse
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator

from benchmarks.common import SMALL, Target, finish, print_table
from kvlens.engines import EngineStore
from kvlens.experiments.sweep import sweep
from kvlens.report import markup
from kvlens.report.export import to_markdown
from kvlens.report.sweep import report
from kvlens.runs.sweep import SweepRun, SweepSettings

FIRST_POINT = "first point"
REHEARSAL = {"caches": ["packed:4"], "count": 1, "prompt_tokens": 96, "scored_tokens": 16}


def drawn(store: EngineStore, **fields: object) -> Iterator[SweepRun]:
    """A sweep that keeps its cells in a new folder, with every snapshot made ready for the page."""
    with tempfile.TemporaryDirectory() as cells:
        for run in sweep(SweepSettings.model_validate({"cells": cells, **fields}), store):
            markup.payload(report(run), "")
            yield run


def run_default(quick: bool) -> None:
    announced = False
    for run in drawn(EngineStore(), model=SMALL, **(REHEARSAL if quick else {})):
        if not announced and any(row.figures and row.quantizes for row in run.rows):
            print(FIRST_POINT, flush=True)
            announced = True
    print(to_markdown(run))
    sys.exit(any(row.error or not row.speed for row in run.rows))  # a failed cache would save time


def time_default(quick: bool) -> tuple[float, float]:
    """Seconds from starting a process to the first quantized cache's point, and to the process's end."""
    command = [sys.executable, "-m", "benchmarks.sweep", "--default-only", *["--quick"] * quick]
    started, first = time.perf_counter(), float("inf")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            if line.strip() == FIRST_POINT:
                first = time.perf_counter() - started
            else:
                print(line, end="")
    if child.returncode:
        sys.exit("The default sweep did not measure every cache.")
    return first, time.perf_counter() - started


def growth(few: int) -> tuple[float, float]:
    """Of time and memory, at ten times the prompts. A tiny model lets the sweep's own bookkeeping show."""
    from tests import tiny

    store, costs = EngineStore(), []
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(tiny.tiny_model(), folder)

        def seconds(count: int) -> float:
            prompts = [f"This is prompt {number}. " * 6 for number in range(count)]
            sizes = {"prompt_tokens": 64, "scored_tokens": 32, "speed": False}
            started = time.perf_counter()
            for _ in drawn(store, model=model, caches=["llamacpp:8", "llamacpp:4"], prompts=prompts, **sizes):
                pass
            return time.perf_counter() - started

        def mebibytes(count: int) -> float:
            tracemalloc.start()  # in a run of its own, which it slows
            seconds(count)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            return peak / 2**20

        seconds(2)
        for count in (few, 10 * few):
            # The lesser of two, since one may hold a resizing of Python's own table of interned names.
            costs.append((count, seconds(count), min(mebibytes(count), mebibytes(count))))
    rows = [[str(count), f"{elapsed:.2f}", f"{peak:.2f}"] for count, elapsed, peak in costs]
    print_table(["prompts", "seconds", "peak of Python's and NumPy's allocations, MiB"], rows)
    return costs[1][1] / costs[0][1], costs[1][2] / costs[0][2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a rehearsal, whose figures mean nothing")
    parser.add_argument("--default-only", action="store_true", help="run the default sweep, untimed")
    options = parser.parse_args()
    if options.default_only:
        run_default(options.quick)
    EngineStore().get(SMALL)  # so that the model and the compiled kernels are on disk
    first, whole = time_default(options.quick)
    time_growth, memory_growth = growth(3 if options.quick else 50)
    finish(
        [
            Target("default sweep, seconds", whole, 300, at_most=True),
            Target("its first quantized point, seconds", first, 15, at_most=True),
            Target("time at 10× the prompts (10, and a tenth for noise)", time_growth, 11, at_most=True),
            Target("memory at 10× the prompts", memory_growth, 10, at_most=True),
        ]
    )


if __name__ == "__main__":
    main()
