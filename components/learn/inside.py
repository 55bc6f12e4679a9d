"""Inside the cache, on the model and the prompt that are chosen in Compare."""

import gradio as gr

from kvlens import presets
from kvlens.caches import parse_spec
from kvlens.errors import InputError
from kvlens.experiments.inside import inside
from kvlens.lessons.running import inside_recording_path, opening_inside
from kvlens.runner import Task
from kvlens.runs import load_run
from kvlens.runs.inside import InsideRun, InsideSettings

from ..shell import notices
from ..shell.menus import usual_specs
from ..shell.run_view import RunView, Updates
from ..shell.services import Services
from ..shell.theme import QUIET, panel
from ..shell.values import Values

_TITLE = "Inside the cache"
_INTRODUCTION = "Press Look inside to see a prompt's real keys and values, and what a cache keeps of them."
_OUT_OF_DATE = "Compare now has another model or prompt than this. Press Look inside to see that one."
_HINT = """
<p class="aside">The real keys and values of the <b>model and prompt chosen under Compare</b>, beside what a
cache keeps of them. Each <b>layer</b> of a model has several attention <b>heads</b>, which look for different
things. Change a setting to look elsewhere.</p>
"""


class InsideView(RunView):
    def __init__(self, services: Services, tab: gr.Tab) -> None:
        super().__init__(services, "inside")
        opening, recorded = opening_inside(), _recorded()
        last_layer, last_head = _last_indices(recorded) if recorded else (opening.layer, opening.head)
        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes=["controls", "stays-in-view"], min_width=0):
                panel(_HINT)
                self._cache = gr.Dropdown(
                    usual_specs(),
                    value=opening.cache,
                    label="Cache to look into",
                    info="Or type a spec, such as packed:k4v2.",
                    allow_custom_value=True,
                )
                self._layer = gr.Slider(0, last_layer, opening.layer, step=1, label="Layer", buttons=[])
                self._head = gr.Slider(0, last_head, opening.head, step=1, label="Head", buttons=[])
                self.lay_out_actions("Look inside")
            with gr.Column(min_width=0):
                self.lay_out_results(_TITLE, _INTRODUCTION, recorded)

        inputs = {self._cache, self._layer, self._head, *services.page.compare_inputs}
        self.open_ended = [self._layer, self._head]
        self.connect(inputs, self._order)
        outputs = [self.receiver, self.notice, self._layer, self._head, *self._buttons(busy=False)]
        changes = [self._cache.input, self._layer.release, self._head.release]
        gr.on(changes, self._follow, inputs | {self.visit}, outputs, trigger_mode="always_last", **QUIET)
        self.ended.then(self._catch_up, inputs | {self.visit}, outputs, **QUIET)
        tab.select(self._mind_compare, inputs | {self.visit}, self.notice, **QUIET)

    def _order(self, values: Values) -> Task:
        model, prompt, raw = self.services.page.model_and_prompt(values)
        settings = InsideSettings(
            model=model,
            prompt=prompt,
            raw=raw,
            cache=self.services.allowed_spec(values[self._cache] or ""),
            layer=max(0, int(values[self._layer] or 0)),
            head=max(0, int(values[self._head] or 0)),
            device=self.services.device,
            engine=self.services.engine,
        )
        is_preset = any(prompt == preset.text for preset in presets.prompts())
        return Task(inside, settings, shared=is_preset and not parse_spec(settings.cache).files)

    def _mind_compare(self, values: Values) -> str | Updates:
        """Says so if the run on show is of something else. Running unasked might download a model."""
        visit = values[self.visit]
        if visit.feed or not isinstance(shown := visit.run or self._recorded, InsideRun):
            return gr.skip()
        try:
            chosen = self.services.page.model_and_prompt(values)
        except InputError as error:
            return notices.error(str(error))
        is_current = chosen == (shown.settings.model, shown.settings.prompt, shown.settings.raw)
        return "" if is_current else notices.note(_OUT_OF_DATE)

    def _follow(self, values: Values) -> Updates:
        """A change starts a run, unless one is under way: `_catch_up` then sees to it."""
        visit = values[self.visit]
        try:
            task = self._order(values)
            if visit.feed or (visit.task and visit.task.settings == task.settings):
                return gr.skip()
            return self.start(visit, task)
        except InputError as error:
            return {self.notice: notices.error(str(error))}

    def _catch_up(self, values: Values) -> Updates:
        """After a run: follow what was changed meanwhile, or else fit the sliders to its model."""
        visit = values[self.visit]
        if not visit.feed or not visit.feed.job.state.finished:
            return gr.skip()
        run, visit.feed = visit.feed.job.state.run, None
        if not isinstance(run, InsideRun):
            return gr.skip()
        if (followed := self._follow(values)) != gr.skip():
            return followed
        last_layer, last_head = _last_indices(run)
        return {
            self._layer: gr.update(maximum=last_layer, value=run.settings.layer),
            self._head: gr.update(maximum=last_head, value=run.settings.head),
        }


def _last_indices(run: InsideRun) -> tuple[int, int]:
    return max(1, run.layers[-1].layer), max(1, run.heads - 1)  # a slider needs two ends


def _recorded() -> InsideRun | None:
    try:
        run = load_run(inside_recording_path())
    except InputError:
        return None
    return run if isinstance(run, InsideRun) else None
