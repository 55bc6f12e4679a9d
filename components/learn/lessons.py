"""Lessons: predict, run, and read what was seen."""

import logging
from dataclasses import dataclass

import gradio as gr

from kvlens.errors import InputError
from kvlens.lessons.files import Lesson, paragraphs
from kvlens.lessons.report import lesson_report
from kvlens.lessons.running import recorded_run, settings_of
from kvlens.lessons.shelf import shelf
from kvlens.report.document import Report
from kvlens.runner import JobState, Task

from ..shell import gradio_private, links, notices
from ..shell.job_view import JobView
from ..shell.run_view import RunView, Updates, Visit
from ..shell.services import Services
from ..shell.streaming import Frame
from ..shell.theme import QUIET, panel, template
from ..shell.values import Values

RECORDED = "Show the recorded run"
_BUSY = f"The server is busy. You need not wait: “{RECORDED}” explains a real run at once."
_FAILED = f"“{RECORDED}” still works."
_HINT = """
<p class="aside">About ten minutes each, best taken in order. Predict what will happen, run the model, and
read what it did.</p>
"""
_NO_REPORT = '{"html":"","figures":[]}'
_brief = template("lesson", paragraphs=paragraphs).brief
_log = logging.getLogger(__name__)


def lesson_task(services: Services, name: str) -> Task:
    """What Run starts for the lesson of this name. Equal for all visitors, so it is computed once."""
    return _task_of(services, shelf().named(name))


def _task_of(services: Services, lesson: Lesson) -> Task:
    services.allowed_model(lesson.model)
    return Task(lesson.kind.experiment, settings_of(lesson, services.device, services.engine), shared=True)


@dataclass
class LessonVisit(Visit):
    lesson: Lesson | None = None  # that `run` belongs to
    prediction: int | None = None  # as it stood before the result was seen
    had_to_wait: bool = False


class LessonView(RunView):
    def __init__(self, services: Services) -> None:
        self._shelf = shelf()
        lessons = self._shelf.lessons
        super().__init__(services, "lesson", tuple(lesson.experiment for lesson in lessons))
        self.visit = gr.State(LessonVisit())
        for fault in self._shelf.faults:
            _log.warning(fault)
        faults = "".join(map(notices.error, self._shelf.faults))
        if not lessons:
            panel(faults or notices.note("There are no lessons in presets/lessons."))
            return

        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes=["controls", "stays-in-view"], min_width=0):
                self._picker = gr.Radio(
                    [(f"{number}. {lesson.title}", lesson.name) for number, lesson in enumerate(lessons, 1)],
                    value=lessons[0].name,
                    label="Lesson",
                    elem_classes="stacked",
                )
                panel(_HINT + faults)
            with gr.Column(min_width=0):
                with gr.Column(elem_classes=["controls", "lesson"], min_width=0):
                    self._brief = panel(_brief(lessons[0]), elem_id="lesson-brief")
                    self._prediction = gr.Radio(
                        _choices(lessons[0]),
                        label="Your prediction",
                        show_label=False,
                        elem_classes="choices",
                    )
                    self.lay_out_actions("Run the lesson")
                    assert self.run.parent is not None
                    with self.run.parent:
                        self._show = gr.Button(RECORDED, scale=2, min_width=80)
                self.lay_out_results("", "")
        self.report.value, self.open.visible = _NO_REPORT, False
        self._connect()

    def _connect(self) -> None:
        inputs = {self._picker, self._prediction}
        JobView.connect(self, inputs | {self.visit}, self._order)
        # A link names the lesson, and gives away no answer.
        self.services.links.offer(
            self.name, links.by_label({self._picker}), self.link, self._link_line, self.notice
        )
        self._show.click(self._show_recorded, inputs | {self.visit}, [self.report, self.notice], **QUIET)
        turned = [self._brief, self._prediction, self.report, self.notice]
        self._picker.change(
            self._turn_to, [self.visit, self._picker], turned, trigger_mode="always_last", **QUIET
        )
        gradio_private.page_being_built().load(
            self._named_in_address, None, [self._picker, self.notice], **QUIET
        )

    def _named_in_address(self, request: gr.Request) -> Updates:
        if not (name := request.query_params.get("lesson")):
            return gr.skip()
        try:
            return {self._picker: self._shelf.named(name).name}
        except InputError as error:
            return {self.notice: notices.error(str(error))}

    def _turn_to(self, visit: LessonVisit, name: str) -> Updates:
        lesson = self._shelf.named(name)
        self._put_away(visit)
        return {
            self._brief: _brief(lesson),
            self._prediction: gr.update(choices=_choices(lesson), value=None),
            self.report: _NO_REPORT,
            self.notice: "",
        }

    def _put_away(self, visit: LessonVisit) -> None:
        visit.task = visit.run = None  # first, so that the job's last frame draws nothing
        self.cancel(visit)

    def _take_prediction(self, values: Values) -> Lesson:
        visit, lesson = values[self.visit], self._shelf.named(values[self._picker])
        texts, predicted = _choices(lesson), values[self._prediction]
        visit.lesson, visit.prediction = lesson, texts.index(predicted) if predicted in texts else None
        return lesson

    def _order(self, values: Values) -> Task:
        visit = values[self.visit]
        self._put_away(visit)
        visit.had_to_wait = self.services.runner.is_busy
        try:
            return _task_of(self.services, self._take_prediction(values))
        except InputError as error:
            raise InputError(f"{error} {_FAILED}") from error

    def _show_recorded(self, values: Values) -> Updates:
        visit = values[self.visit]
        try:
            run = recorded_run(self._shelf.named(values[self._picker]))
        except InputError as error:
            return {self.notice: notices.error(str(error))}
        self._put_away(visit)
        self._take_prediction(values)
        visit.run = run
        return {self.report: self.payload(visit, "Recorded run"), self.notice: ""}

    def report_for(self, visit: Visit) -> Report:
        if isinstance(visit, LessonVisit) and visit.lesson and visit.run:
            return lesson_report(visit.lesson, visit.run, visit.prediction)
        return super().report_for(visit)

    def _draw(self, visit: Visit, state: JobState) -> Frame:
        assert isinstance(visit, LessonVisit)
        if visit.task is None:  # the student has turned to something else
            return {self._notice_name: ""}
        frame = super()._draw(visit, state)
        if state.error:
            frame[self._notice_name] += notices.note(_FAILED)
        elif visit.had_to_wait and state.run is None and not state.finished:
            frame[self._notice_name] += notices.note(_BUSY)
        return frame


def _choices(lesson: Lesson) -> list[str]:
    return [choice.text for choice in lesson.choices]
