"""What every view that runs something has: Run, Stop, progress, a link, and the run's files."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import ValidationError

from kvlens.errors import InputError, describe_invalid
from kvlens.report.runs import drawing_saved
from kvlens.runner import JobState, Task
from kvlens.runs import Progress, Run, load_run

from . import downloads, notices
from .services import Services
from .streaming import Feed, Frame, live_panel, receiver
from .theme import QUIET, panel
from .values import Updates, Values

_DOWNLOADS = {".json": "JSON", ".html": "HTML report", ".csv": "CSV", ".md": "Markdown"}


@dataclass
class Visit:
    """One view on one open page. It stays on the server, and handlers change it in place."""

    run: Run | None = None  # on show; None while that is the recorded run
    task: Task | None = None  # the last that was started
    feed: Feed | None = None
    progress: Progress | None = None
    report_due: float = 0.0  # when the parts that are dear to draw may be drawn again


class JobView(ABC):
    def __init__(self, services: Services, kinds: tuple[str, ...], prefix: str = "") -> None:
        """It opens saved runs of these `kinds`. The ids of its elements begin with `prefix`."""
        self.services, self._kinds, self._prefix = services, kinds, prefix
        self._notice_name = f"{prefix}notice"
        self._recorded: Run | None = None
        self.panels: dict[str, Any] = {}  # those that frames update, by name
        self.visit = gr.State(Visit())

    @abstractmethod
    def _draw(self, visit: Visit, state: JobState) -> Frame: ...

    @abstractmethod
    def _draw_saved(self, run: Run) -> Frame: ...

    def lay_out_actions(self, label: str = "Run") -> None:
        with gr.Row(elem_classes="actions"):
            self.run = gr.Button(label, variant="primary", scale=2, min_width=80)
            self.stop = gr.Button("Stop", interactive=False, scale=1, min_width=80)
        self.notice = live_panel(self._notice_name, elem_classes="notice-line")

    def lay_out_files(self) -> None:
        with gr.Row(elem_classes="files"):
            self._savers = {
                suffix: gr.Button(f"Download {kind}", size="md", min_width=130)
                for suffix, kind in _DOWNLOADS.items()
            }
            self.open = gr.UploadButton("Open a saved run", size="md", min_width=130)
            self.link = gr.Button("Link to these settings", size="md", min_width=130)
        self._file_notice = panel(elem_id=f"{self._prefix}file-notice", elem_classes="notice-line")
        self._link_line = self.services.links.line()
        self._saver, self.receiver = downloads.saver(), receiver(self._notice_name)

    def connect(self, inputs: set[Any], order: Callable[[Values], Task]) -> None:
        """`order` checks what the page sent, and raises InputError if it will not do."""
        self.starts_on(self.run, inputs, order)
        self.stop.click(self.cancel, self.visit, queue=False, **QUIET)
        self.ended = self.receiver.stop(self._finish, self.visit, list(self._buttons(busy=False)), **QUIET)
        for suffix, button in self._savers.items():
            button.click(partial(self._save, suffix), self.visit, [self._saver, self._file_notice], **QUIET)
        self.open.upload(
            self._open, [self.visit, self.open], [self._file_notice, *self.panels.values()], **QUIET
        )

    def starts_on(self, button: gr.Button, inputs: set[Any], order: Callable[[Values], Task]) -> None:
        def start(values: Values) -> Updates:
            try:
                return self.start(values[self.visit], order(values)) | {self._file_notice: ""}
            except ValidationError as error:
                return {self.notice: notices.error(f"A setting is not valid ({describe_invalid(error)}).")}
            except InputError as error:
                return {self.notice: notices.error(str(error))}

        outputs = [self.receiver, self.notice, self._file_notice, *self._buttons(busy=False)]
        button.click(start, inputs | {self.visit}, outputs, **QUIET)

    def start(self, visit: Visit, task: Task) -> Updates:
        self.cancel(visit)  # one job a view, so that Stop reaches all of its work
        visit.task, visit.progress, visit.report_due = task, None, 0.0
        visit.feed = Feed(self.services.submit(task), partial(self._draw, visit))
        return self._buttons(busy=True) | {self.receiver: self.services.feeds.offer(visit.feed)}

    def cancel(self, visit: Visit) -> None:
        """The job's feed goes on to deliver the stopped run."""
        if visit.feed:
            visit.feed.job.cancel()

    def _finish(self, visit: Visit) -> Updates:
        self.cancel(visit)  # the feed may have ended because its connection broke
        return self._buttons(busy=False)

    def _buttons(self, busy: bool) -> Updates:
        updates: Updates = {button: gr.update(interactive=not busy) for button in (self.run, self.open)}
        return updates | {self.stop: gr.update(interactive=busy)}

    def _save(self, suffix: str, visit: Visit) -> tuple[Any, str]:
        if (run := visit.run or self._recorded) is None:
            return gr.skip(), notices.error("There is no run to download yet. Start one first.")
        return downloads.run_file(run, suffix), ""

    def _open(self, visit: Visit, path: str) -> Updates:
        name = Path(path).name
        try:
            run = load_run(path).stopped()
            if run.kind not in self._kinds:
                raise InputError(f"{name} is a {run.kind} run. Open it in its own view.")
            with drawing_saved(run, name):
                frame = self._draw_saved(run)
        except InputError as error:
            return {self._file_notice: notices.error(str(error))}
        visit.run, visit.task = run, None
        updates = {self.panels[name]: value for name, value in frame.items()}
        return updates | {self._file_notice: notices.note(f"Opened {name}.")}
