"""On a ZeroGPU Space a GPU exists only inside one decorated function, which runs in a forked process.

A task goes in and job states come out, all pickled. Nothing that a later call needs is kept there.
"""

import os
from collections.abc import Callable, Generator
from contextvars import copy_context
from functools import cache
from typing import Any

import gradio as gr

from kvlens.engines import EngineStore, hub
from kvlens.engines.download import download_weights
from kvlens.errors import InputError
from kvlens.runner import Experiment, JobState, Runner, Task
from kvlens.runs import Progress, Run, Watch

SECONDS, LONG_SECONDS = 60, 120  # asked of the visitor's quota
STATE_SECONDS = 0.25


def is_active() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


@cache
def gpu_function() -> Callable[[Task], Generator[JobState, None, None]]:
    """Call once before the page is launched: ZeroGPU refuses a Space that has no such function by then."""
    import spaces

    decorated: Any = spaces.GPU(duration=lambda task: LONG_SECONDS if task.long else SECONDS)(states_of)
    return decorated


@cache
def _runner_of(process: int) -> Runner:
    return Runner()  # a fork leaves its parent's threads behind


def states_of(task: Task) -> Generator[JobState, None, None]:
    """Yields even when nothing has changed, since a yield is where the caller's Stop arrives."""
    runner = _runner_of(os.getpid())
    job = runner.submit(lambda watch: task.experiment(task.settings, EngineStore(), watch))
    try:
        while not (state := job.state).finished:
            yield state
            job.wait_until_finished(STATE_SECONDS)
        yield state
    finally:
        job.cancel()


def on_gpu(task: Task) -> Experiment:
    """Call while the visitor's request is being handled: it says whose quota pays."""
    context = copy_context()

    def experiment(watch: Watch) -> Generator[Run, None, None]:
        model = task.settings.model_dump()["model"]
        hub.load_config(model)
        download_weights(model, watch)  # not on the GPU's clock
        watch(Progress("Waiting for a GPU"))
        states = gpu_function()(task)
        try:
            while (state := context.run(next, states, None)) is not None:
                if state.run is not None:
                    yield state.run
                if state.error:
                    raise InputError(state.error)
                if state.progress is not None:
                    watch(state.progress)
        except gr.Error as refusal:
            raise InputError(
                f"No GPU for this run: {refusal.message}. Each lesson has a recorded run meanwhile."
            ) from refusal
        finally:
            context.run(states.close)

    return experiment
