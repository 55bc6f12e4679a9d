"""The one compute thread. Only it advances experiments, so that timings and peaks are clean."""

import logging
import queue
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

from kvlens.errors import InputError, first_line
from kvlens.runs import Progress, Run, Watch

Experiment = Callable[[Watch], Generator[Run, None, None]]
_log = logging.getLogger(__name__)


class Cancelled(BaseException):
    """Raised through an experiment by its watch. Not an Exception, so no handler takes it for a fault."""


@dataclass(frozen=True)
class JobState:
    progress: Progress | None = None  # None while results are streaming
    run: Run | None = None  # the latest snapshot
    error: str | None = None
    finished: bool = False


class Job:
    """An experiment that is queued or running. Viewers read its latest state, and so never fall behind."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._changed = threading.Condition()
        self.state = JobState(Progress("Waiting for the run before this one"))

    def wait(self, seen: JobState | None, timeout: float) -> JobState:
        """The state once it differs from `seen`, or after `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self.state is not seen, timeout)
            return self.state

    def cancel(self) -> None:
        """Ends the job at once for its viewers, with what was measured. The work stops at its next report."""
        self._finish()

    def _finish(self, error: str | None = None) -> None:
        with self._changed:
            if not self.state.finished:
                run = self.state.run
                self.state = JobState(None, run and run.stopped(), error, finished=True)
                self._changed.notify_all()

    def _report(self, event: Progress | Run) -> None:
        with self._changed:
            if self.state.finished:
                raise Cancelled
            self.state = (
                replace(self.state, progress=event) if isinstance(event, Progress) else JobState(run=event)
            )
            self._changed.notify_all()

    def _execute(self) -> None:
        message = None
        try:
            self._report(Progress("Starting"))
            snapshots = self._experiment(self._report)
            try:
                for snapshot in snapshots:
                    self._report(snapshot)
            finally:
                snapshots.close()
        except Cancelled:
            pass
        except InputError as error:
            message = str(error)
        except Exception as error:  # the thread must outlive any one job
            _log.exception("A run failed")
            message = f"The run failed: {first_line(error)}"
        self._finish(message)


class Runner:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="kvlens-runner", daemon=True).start()

    def submit(self, experiment: Experiment) -> Job:
        job = Job(experiment)
        self._jobs.put(job)
        return job

    def _serve(self) -> None:
        while True:
            self._jobs.get()._execute()
