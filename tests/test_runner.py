import threading

import pytest

from kvlens.errors import InputError
from kvlens.runner import Runner
from kvlens.runs import Progress
from tests.sample_run import sample_run

PATIENCE = 30
DONE = sample_run()
RUNNING = DONE.model_copy(update={"status": "running"})


@pytest.fixture(scope="module")
def runner():
    return Runner()


def until(job, condition=lambda state: state.finished):
    state = job.state
    while not condition(state):
        seen, state = state, job.wait(state, PATIENCE)
        assert state is not seen, "the job stood still"
    return state


def finishes(watch):
    yield RUNNING
    yield DONE


def test_a_job_ends_with_its_last_snapshot(runner):
    state = until(runner.submit(finishes))
    assert (state.run, state.error, state.progress) == (DONE, None, None)


def test_jobs_run_in_turn_on_one_thread(runner):
    events = []

    def experiment(name):
        events.append((name, threading.get_ident()))
        yield DONE
        events.append((name, threading.get_ident()))

    jobs = [runner.submit(lambda watch, name=name: experiment(name)) for name in "ab"]
    until(jobs[1])
    names, threads = zip(*events, strict=True)
    assert names == ("a", "a", "b", "b")
    assert len(set(threads)) == 1
    assert threads[0] != threading.get_ident()


def test_cancelling_keeps_the_measurements_without_waiting_and_frees_the_experiment(runner):
    release, freed = threading.Event(), threading.Event()

    def experiment(watch):
        try:
            yield RUNNING
            release.wait(PATIENCE)
            yield DONE
        finally:
            freed.set()

    job = runner.submit(experiment)
    until(job, lambda state: state.run is not None)
    job.cancel()
    assert job.state.finished
    assert not freed.is_set()
    release.set()
    assert freed.wait(PATIENCE)
    assert job.state.run == RUNNING.stopped()


def test_cancelling_interrupts_a_long_call_at_its_next_report(runner):
    release, reached = threading.Event(), []

    def experiment(watch):
        watch(Progress("Prefill", 0.1))
        release.wait(PATIENCE)
        watch(Progress("Prefill", 0.2))
        reached.append("the end")
        yield DONE

    job = runner.submit(experiment)
    until(job, lambda state: state.progress == Progress("Prefill", 0.1))
    queued = runner.submit(lambda watch: reached.append("the queued job"))
    queued.cancel()
    job.cancel()
    release.set()
    until(runner.submit(finishes))
    assert (job.state.run, job.state.error, reached) == (None, None, [])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (InputError("Too long."), "Too long."),
        (RuntimeError("no memory\nat 0x1"), "The run failed: no memory"),
    ],
)
def test_a_failure_is_one_message_and_the_next_job_runs(runner, error, message):
    def experiment(watch):
        yield RUNNING
        raise error

    state = until(runner.submit(experiment))
    assert (state.error, state.run.status) == (message, "stopped")
    assert until(runner.submit(finishes)).run == DONE
