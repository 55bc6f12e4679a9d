"""The Compare tab: what happens when its buttons are pressed."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from kvlens import presets
from kvlens.caches import quote_path
from kvlens.errors import InputError
from kvlens.experiments.calibrate import calibrate_for_app
from kvlens.experiments.compare import compare
from kvlens.report.tables import to_csv
from kvlens.runner import Experiment, JobState
from kvlens.runs import CompareRun, Run, Watch, load_run

from . import compare_views as views
from . import downloads, notices
from .compare_form import QUIET, CompareForm, Order
from .compare_results import CompareResults, text_frame, whole_frame
from .lane_controls import Values
from .services import Services
from .streaming import Feed, Frame, receiver

Updates = dict[Any, Any]  # by component
CHART_SECONDS = 1.0  # charts are dear to draw, and a verdict that changed faster could not be read


@dataclass
class Visit:
    """One open page. It stays on the server, and handlers change it in place."""

    run: CompareRun | None = None  # on show; None while that is the recorded run
    feed: Feed | None = None
    calibrating: str | None = None  # the model, if that is what the feed's job does
    scales: dict[str, Path] = field(default_factory=dict)  # by model
    charts_due: float = 0.0

    def draw(self, state: JobState) -> Frame:
        frame = {"notice": self._notice(state)}
        if not isinstance(state.run, CompareRun):
            return frame
        self.run = state.run
        if time.monotonic() < self.charts_due and not state.finished:
            return frame | text_frame(self.run)
        self.charts_due = time.monotonic() + CHART_SECONDS
        return frame | whole_frame(self.run)

    def _notice(self, state: JobState) -> str:
        if state.error:
            return notices.error(state.error)
        if state.progress:
            return notices.progress(state.progress)
        if state.finished and state.run is None and self.calibrating not in self.scales:
            return notices.note("Stopped before anything was measured.")
        return ""


class CompareTab:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._recorded = _load_comparison(presets.recorded_run_path())
        self._visit = gr.State(Visit())
        with gr.Row(elem_id="compare"):
            with gr.Column(elem_id="controls", min_width=0):
                self._form = CompareForm(services)
            with gr.Column(elem_id="results", min_width=0):
                self._results = CompareResults(self._recorded, "Recorded run")
        self._receiver = receiver()
        self._connect()

    def _connect(self) -> None:
        form, results, visit = self._form, self._results, self._visit
        inputs, panels = form.inputs | {visit}, results.panels
        state = [self._receiver, form.notice, form.run, form.stop, form.calibrate, results.open]
        lanes = [control for lane in form.lanes for control in (lane.backend, lane.calibrated)]
        form.run.click(self._run, inputs, [*state, results.file_notice], **QUIET)
        form.calibrate.click(self._calibrate, inputs, state, **QUIET)
        form.stop.click(self._stop, visit, queue=False, **QUIET)
        self._receiver.stop(self._finish, inputs, [*state, *lanes], **QUIET)
        panels["shaded"].click(self._inspect, visit, panels["detail"], trigger_mode="always_last", **QUIET)
        results.save_json.click(self._save_json, visit, results.saver, **QUIET)
        results.save_csv.click(self._save_csv, visit, results.saver, **QUIET)
        results.open.upload(
            self._open, [visit, results.open], [results.file_notice, *panels.values()], **QUIET
        )

    def _run(self, values: Values) -> Updates:
        visit = values[self._visit]
        try:
            order = self._form.order(values)
        except InputError as error:
            return {self._form.notice: notices.error(str(error))}
        started = self._submit(visit, lambda watch: self._compare(order, visit, watch))
        return started | {self._results.file_notice: ""}

    def _compare(self, order: Order, visit: Visit, watch: Watch) -> Generator[Run, None, None]:
        settings = order.settings
        if order.calibrated:
            scales = f",scales={quote_path(self._scales(settings.model, visit, watch))}"
            caches = [spec + scales * (i in order.calibrated) for i, spec in enumerate(settings.caches)]
            settings = settings.model_copy(update={"caches": caches})
        yield from compare(settings, self._services.store, watch)

    def _scales(self, model: str, visit: Visit, watch: Watch) -> Path:
        if model not in visit.scales:
            shared = self._services
            visit.scales[model] = calibrate_for_app(model, shared.store, watch, shared.device, shared.engine)
        return visit.scales[model]

    def _calibrate(self, values: Values) -> Updates:
        visit = values[self._visit]
        try:
            model = self._form.model(values)
        except InputError as error:
            return {self._form.notice: notices.error(str(error))}

        def measure(watch: Watch) -> Generator[Run, None, None]:
            self._scales(model, visit, watch)
            yield from ()  # the result is a file, not a run

        return self._submit(visit, measure, calibrating=model)

    def _submit(self, visit: Visit, experiment: Experiment, calibrating: str | None = None) -> Updates:
        self._stop(visit)  # one job a page, so that Stop reaches all of a visitor's work
        visit.calibrating, visit.charts_due = calibrating, 0.0
        visit.feed = Feed(self._services.runner.submit(experiment), visit.draw)
        return self._buttons(busy=True) | {self._receiver: self._services.feeds.offer(visit.feed)}

    def _stop(self, visit: Visit) -> None:
        """The job's feed goes on to deliver the stopped run."""
        if visit.feed:
            visit.feed.job.cancel()

    def _finish(self, values: Values) -> Updates:
        visit, updates = values[self._visit], self._buttons(busy=False)
        self._stop(visit)  # the feed may have ended because its connection broke
        if visit.calibrating in visit.scales:
            lane = self._form.lane_for_scales(values)
            done = notices.note(
                f"Calibrated. Lane {lane.position} is fp8 with the measured scales: press Run."
            )
            updates |= {self._form.notice: done, lane.backend: "fp8", lane.calibrated: True}
        return updates

    def _buttons(self, busy: bool) -> Updates:
        idle = (self._form.run, self._form.calibrate, self._results.open)
        updates: Updates = {button: gr.update(interactive=not busy) for button in idle}
        return updates | {self._form.stop: gr.update(interactive=busy)}

    def _inspect(self, visit: Visit, event: gr.EventData) -> str:
        position, index = getattr(event, "lane", None), getattr(event, "index", None)
        return views.token_detail(visit.run or self._recorded, position, index)

    def _save_json(self, visit: Visit) -> str:
        run = visit.run or self._recorded
        return downloads.file(f"{_file_stem(run)}.json", run.stopped().to_json() + "\n")

    def _save_csv(self, visit: Visit) -> str:
        run = visit.run or self._recorded
        # Without the byte order mark, Excel reads UTF-8 as its local code page.
        return downloads.file(f"{_file_stem(run)}.csv", "\ufeff" + to_csv(run.stopped()))

    def _open(self, visit: Visit, path: str) -> Updates:
        notice, name = self._results.file_notice, Path(path).name
        try:
            run = _load_comparison(Path(path))
            frame = whole_frame(run, "Saved run")
            run.to_json()  # refuses half a surrogate pair, which no page can be sent
        except InputError as error:
            return {notice: notices.error(str(error))}
        except (ArithmeticError, ValueError):
            return {
                notice: notices.error(f"{name} holds figures or text that no run can have. Save it again.")
            }
        visit.run = run
        updates = {self._results.panels[panel]: value for panel, value in frame.items()}
        return updates | {notice: notices.note(f"Opened {name}.")}


def _load_comparison(path: Path) -> CompareRun:
    run = load_run(path)
    if not isinstance(run, CompareRun):
        raise InputError(f"{path.name} is a {run.kind} run. Open a saved comparison here.")
    return run.stopped()


def _file_stem(run: CompareRun) -> str:
    return f"kvlens-compare-{run.created:%Y%m%d-%H%M%S}"
