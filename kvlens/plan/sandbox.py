"""Working on a stranger's file in a process of its own, which is ended if it takes too much.

transformers builds whatever a config asks for, and no list of keys tells which configs ask for too much.
"""

import gc
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch
from huggingface_hub import constants

from kvlens.errors import InputError, first_line
from kvlens.units import GIB, format_bytes

MEMORY_LIMIT = GIB // 2  # beyond what the process starts with
PROCESSOR_SECONDS = 20
WAITING_SECONDS = 120
_POLL_SECONDS = 0.01
# A fork has the libraries loaded already, which saves seconds. Only on Linux is it safe.
_PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_AT_ONCE = threading.Semaphore(2)
_Result = TypeVar("_Result")


def contained(name: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, with the Hub out of reach. `name` is what messages call the file."""
    with _AT_ONCE:
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        child = _PROCESSES.Process(target=_work, args=(theirs, name, function, arguments), daemon=True)
        child.start()
        theirs.close()
        try:
            outcome: _Result | InputError = _await_outcome(ours, child.pid, name)
        except (EOFError, psutil.Error) as error:
            raise InputError(f"No model can be built from {name}: the attempt crashed. Check it.") from error
        finally:
            child.kill()
            child.join()
            ours.close()
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _await_outcome(pipe: Connection, pid: int, name: str) -> Any:
    deadline = time.monotonic() + WAITING_SECONDS
    start, process = None, psutil.Process(pid)
    while time.monotonic() < deadline:
        if pipe.poll(_POLL_SECONDS):
            if start is not None:
                return pipe.recv()
            start = pipe.recv()
        elif start is not None:
            memory, seconds = _used(process)
            if memory - start[0] > MEMORY_LIMIT:
                return _too_much(name, f"{format_bytes(MEMORY_LIMIT)} of memory")
            if seconds - start[1] > PROCESSOR_SECONDS:
                return _too_much(name, f"{PROCESSOR_SECONDS} s of processor time")
    return InputError(f"Reading {name} did not end within {WAITING_SECONDS} s. Try again.")


def _too_much(name: str, limit: str) -> InputError:
    return InputError(f"Building {name} without weights took over {limit}, as no real model does. Check it.")


def _used(process: psutil.Process) -> tuple[int, float]:
    memory = process.memory_info()  # a fork counts its libraries again as it comes to use them
    return memory.rss - getattr(memory, "shared", 0), sum(process.cpu_times()[:2])


def _work(pipe: Connection, name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    gc.freeze()  # the parent's garbage is the parent's to finalize
    constants.HF_HUB_OFFLINE = True  # importing some models' code asks the Hub for kernels
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe.send(_used(psutil.Process()))
    try:
        outcome = function(*arguments)
    except InputError as error:
        outcome = InputError(str(error))
    except Exception as error:
        outcome = InputError(f"No model can be built from {name} ({first_line(error)}). Check it.")
    pipe.send(outcome)


def _end_with_parent() -> None:
    """Or nobody would hold this process to its limits."""
    _PROCESSES.parent_process().join()
    os._exit(1)
