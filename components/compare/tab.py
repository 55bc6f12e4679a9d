"""The Compare tab: what happens when its buttons are pressed."""

import time
from typing import Any

import gradio as gr

from kvlens import presets
from kvlens.calibration.maxima import keep_shipped_scales
from kvlens.runner import JobState, Task
from kvlens.runs import CompareRun, ModelSettings, Run, load_run

from ..shell import notices
from ..shell.job_view import JobView, Updates, Visit
from ..shell.services import Services
from ..shell.streaming import Frame
from ..shell.theme import QUIET
from ..shell.values import Values
from . import views
from .form import CompareForm
from .results import chart_frame, lay_out_results, text_frame, whole_frame

CHART_SECONDS = 4.0  # charts are dear to draw, and a verdict that changed faster could not be read


class CompareTab(JobView):
    def __init__(self, services: Services) -> None:
        super().__init__(services, ("compare",))
        self._recorded = load_run(presets.recorded_run_path())
        with gr.Row(elem_id="compare"):
            with gr.Column(elem_id="controls", min_width=0):
                form = self._form = services.page = CompareForm(services, self)
            with gr.Column(elem_id="results", min_width=0):
                self.panels = lay_out_results(self._shown(Visit()), "Recorded run", self.lay_out_files)
        self.connect(form.inputs, form.order)
        self.starts_on(form.calibrate, form.inputs, self._calibration)
        lanes = [control for lane in form.lanes for control in lane.outputs]
        self.ended.then(self._use_scales, form.inputs | {self.visit}, [self.notice, *lanes], **QUIET)
        self.panels["shaded"].click(
            self._inspect, self.visit, self.panels["detail"], trigger_mode="always_last", **QUIET
        )
        services.links.offer("compare", form.linking, self.link, self._link_line, self.notice)

    def _draw(self, visit: Visit, state: JobState) -> Frame:
        frame = {"notice": notices.for_job(state, state.progress)}
        if not isinstance(run := state.run, CompareRun):
            return frame
        is_first, visit.run, origin = not visit.report_due, run, notices.origin(state)
        if time.monotonic() < visit.report_due and not state.finished:
            return frame | text_frame(run, origin)
        visit.report_due = time.monotonic() + CHART_SECONDS
        return frame | (whole_frame if is_first or state.finished else chart_frame)(run, origin)

    def _draw_saved(self, run: Run) -> Frame:
        return whole_frame(self._shown(Visit(run)), "Saved run")

    def _shown(self, visit: Visit) -> CompareRun:
        run = visit.run or self._recorded
        assert isinstance(run, CompareRun)
        return run

    def _calibration(self, values: Values) -> Task:
        device, engine = self.services.device, self.services.engine
        order = ModelSettings(model=self._form.model(values), device=device, engine=engine)
        return Task(keep_shipped_scales, order, shared=True)

    def _use_scales(self, values: Values) -> Any:
        visit = values[self.visit]
        state = visit.feed and visit.feed.job.state
        if not state or state.error or state.cancelled or state.run:
            return gr.skip()
        lane = self._form.lane_for_scales(values)
        done = notices.note(f"Calibrated. Lane {lane.position} is fp8 with the measured scales: press Run.")
        return {self.notice: done} | lane.show("fp8", calibrated=True)

    def _buttons(self, busy: bool) -> Updates:
        return super()._buttons(busy) | {self._form.calibrate: gr.update(interactive=not busy)}

    def _inspect(self, visit: Visit, event: gr.EventData) -> str:
        position, index = getattr(event, "lane", None), getattr(event, "index", None)
        return views.token_detail(self._shown(visit), position, index)
