"""A view that shows its run's report, as those of Learn and Decide do."""

import time
from collections.abc import Callable
from typing import Any

from kvlens.report import markup
from kvlens.report.document import Report, Text
from kvlens.report.runs import provenance, report_of
from kvlens.runner import JobState, Task
from kvlens.runs import Run

from . import charts, links, notices
from .job_view import JobView, Updates, Visit
from .services import Services
from .streaming import Frame, live_panel
from .theme import static_text
from .values import Values

__all__ = ["RunView", "Updates", "Visit"]

REPORT_SECONDS = 3.0  # between redrawings, which take processor time from the run being measured
_LABELS = {"running": "Running", "done": "Done", "stopped": "Stopped"}


class RunView(JobView):
    """Call `lay_out_actions` among the controls, `lay_out_results` beside them, and then `connect`.

    `name` prefixes the ids of its elements: `NAME-notice` and `NAME-report`.
    """

    def __init__(self, services: Services, name: str, kinds: tuple[str, ...] = ()) -> None:
        super().__init__(services, kinds or (name,), f"{name}-")
        self.name = name
        self.open_ended: list[Any] = []  # sliders whose end depends on the model

    def lay_out_results(self, title: str, introduction: str, recorded: Run | None = None) -> None:
        """Until there is a run, the view shows the recorded one, or else says what it is for."""
        self._recorded = recorded
        first = markup.payload(Report(title, [Text(introduction)]), "")
        self.report = self.panels[f"{self.name}-report"] = live_panel(
            f"{self.name}-report",
            self.payload(Visit(recorded), "Recorded run") if recorded else first,
            markup.static_text("report.js") + static_text("report_panel.js"),
            html_template="<div class='report-host'></div>",
            head=charts.PLOTLY_SCRIPT,
        )
        self.lay_out_files()

    def connect(self, inputs: set[Any], order: Callable[[Values], Task]) -> None:
        super().connect(inputs, order)
        self.services.links.offer(
            self.name, links.by_label(inputs, self.open_ended), self.link, self._link_line, self.notice
        )

    def report_for(self, visit: Visit) -> Report:
        """A view that shows more than the run's own report overrides this."""
        assert visit.run is not None
        return report_of(visit.run)

    def payload(self, visit: Visit, label: str = "") -> str:
        run = visit.run
        assert run is not None
        model = getattr(getattr(run, "settings", None), "model", "")
        return markup.payload(self.report_for(visit), provenance(run), label or _LABELS[run.status], model)

    def _draw(self, visit: Visit, state: JobState) -> Frame:
        visit.progress = None if state.finished else state.progress or visit.progress
        frame = {self._notice_name: notices.for_job(state, visit.progress)}
        is_due = state.finished or (state.run is not visit.run and time.monotonic() >= visit.report_due)
        if state.run is not None and is_due:
            visit.run, visit.report_due = state.run, time.monotonic() + REPORT_SECONDS
            frame[f"{self.name}-report"] = self.payload(visit, notices.origin(state))
        return frame

    def _draw_saved(self, run: Run) -> Frame:
        return {f"{self.name}-report": self.payload(Visit(run), "Saved run")}
