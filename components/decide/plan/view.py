"""The Plan view: will it fit? It is worked out again whenever a control changes."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from kvlens.errors import InputError
from kvlens.inputs.textfiles import read_json_object
from kvlens.plan.arithmetic import plan
from kvlens.plan.configs import shipped_geometries
from kvlens.plan.model import ModelFacts, describe_model, find_model
from kvlens.report.labels import LANE_COLOURS
from kvlens.runs import Progress, Run, Watch
from kvlens.runs.plan import DEFAULT_CACHES, DEFAULT_MODEL, ITEMSIZES, WEIGHT_BITS, PlanSettings

from ...shell import charts, links, notices
from ...shell.menus import cache_menu
from ...shell.services import Services
from ...shell.theme import QUIET, panel
from ...shell.values import Updates, Values
from . import markup as views

UPLOADED = "uploaded config"  # with its space, it can be no Hub id
MAX_CACHES = len(LANE_COLOURS) + 1
PATIENCE_SECONDS = 0.5
# A plan that waits for the runner must not hold up those that need no waiting.
_SHARED: dict[str, Any] = QUIET | {"concurrency_id": "plan", "concurrency_limit": 8}


@dataclass
class ChosenModels:
    """One open page. It stays on the server, and handlers change it in place."""

    uploaded: ModelFacts | None = None
    typed: tuple[str, ModelFacts] | None = None  # the last model from outside the menu


class PlanView:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._shipped = [geometry.name for geometry in shipped_geometries()]
        self._menu = {name: name for name in self._shipped} | {
            model.name: model.id for model in services.models
        }
        self._known = {DEFAULT_MODEL: find_model(DEFAULT_MODEL)}  # the menu's models, shared by all visitors
        self._visit = gr.State(ChosenModels())
        with gr.Row(elem_id="plan"):
            with gr.Column(elem_id="plan-controls", min_width=0):
                self._lay_out_controls()
            with gr.Column(elem_id="plan-results", min_width=0):
                self._lay_out_results()
        inputs = {self._visit, self._model, self._caches, *self._fields.values()}
        outputs = [self._notice, *self._panels]
        changes = [control.change for control in (self._model, self._caches, *self._fields.values())]
        gr.on(changes, self._update, inputs, outputs, trigger_mode="always_last", **_SHARED)
        self._upload.upload(self._open, inputs | {self._upload}, [self._model, *outputs], **_SHARED)
        services.links.offer("plan", links.by_label(inputs), self._link, self._link_line, self._notice)

    def _lay_out_controls(self) -> None:
        self._model = gr.Dropdown(
            list(self._menu.items()),
            value=DEFAULT_MODEL,
            label="Model to plan for",
            info="Or type a Hub id, a folder or a file." if self._services.local else None,
            allow_custom_value=self._services.local,
        )
        self._upload = gr.UploadButton("Open a config.json", size="sm")
        self._caches = cache_menu("Caches to plan", list(DEFAULT_CACHES))
        narrow: dict[str, Any] = {"min_width": 60}
        with gr.Row():
            tokens = gr.Number(16384, label="Context, tokens", precision=0, **narrow)
            batch = gr.Number(8, label="Batch", precision=0, **narrow)
        with gr.Row():
            memory = gr.Textbox("24 GiB", label="Memory", max_lines=1, **narrow)
            devices = gr.Number(1, label="Devices", precision=0, **narrow)
            reserve = gr.Textbox("10%", label="Reserve", max_lines=1, **narrow)
        panel('<p class="aside">Memory and reserve are those of one device.</p>')
        with gr.Row():
            widths = [(f"{bits} bits", bits) for bits in WEIGHT_BITS]
            weight_bits = gr.Dropdown(widths, value=16, label="Weights", filterable=False, **narrow)
            dtype = gr.Dropdown(list(ITEMSIZES), label="Compute dtype", filterable=False, **narrow)
        self._fields: dict[str, Any] = {
            "tokens": tokens,
            "batch": batch,
            "memory": memory,
            "devices": devices,
            "reserve": reserve,
            "weight_bits": weight_bits,
            "dtype": dtype,
        }
        self._notice = panel(elem_id="plan-notice")

    def _lay_out_results(self) -> None:
        values = {control: control.value for control in (self._caches, *self._fields.values())}
        first = plan(self._known[DEFAULT_MODEL], self._settings(values))
        self._panels = [
            panel(views.summary(first), elem_id="plan-summary"),
            charts.chart_row(views.CHARTS, views.figures(first), name="plan-charts"),
            panel(views.working(first), elem_id="plan-working"),
        ]
        self._link = gr.Button("Link to these settings", size="md")
        self._link_line = self._services.links.line()

    def _settings(self, values: Values) -> PlanSettings:
        """Checks what the page sent: nothing that only the browser enforces can be relied on."""
        typed = values[self._caches] or []
        if not 1 <= len(typed) <= MAX_CACHES:
            raise InputError(f"Choose from 1 to {MAX_CACHES} caches to plan.")
        fields = {name: values[control] for name, control in self._fields.items()}
        if empty := [self._fields[name].label for name, value in fields.items() if value in (None, "")]:
            raise InputError(f"{empty[0]} is empty. Fill it in.")
        return PlanSettings.typed(caches=[self._services.allowed_spec(spec) for spec in typed], **fields)

    def _update(self, values: Values) -> Iterator[Updates]:
        try:
            settings = self._settings(values)
            model = yield from self._chosen_model(values[self._model], values[self._visit])
            made = plan(model, settings, leave_out_refused=True)
        except InputError as error:
            yield self._refusal(error)
            return
        shown = views.summary(made), views.figures(made), views.working(made)
        yield {self._notice: "", **dict(zip(self._panels, shown, strict=True))}

    def _chosen_model(self, typed: str | None, visit: ChosenModels) -> Generator[Updates, None, ModelFacts]:
        name = (typed or "").strip()
        name = self._menu.get(name, name)  # a menu that takes free text may hand back a choice's label
        if visit.uploaded and name in (UPLOADED, _upload_label(visit.uploaded)):
            return visit.uploaded
        if name not in self._shipped:
            self._services.allowed_model(name)
        if name in self._menu.values():
            if name not in self._known:
                self._known[name] = yield from self._on_runner(lambda: find_model(name))
            return self._known[name]
        if visit.typed and visit.typed[0] == name:
            return visit.typed[1]
        model = yield from self._on_runner(lambda: find_model(name))
        visit.typed = name, model
        return model

    def _open(self, values: Values) -> Iterator[Updates]:
        path = Path(values[self._upload])
        try:
            document = read_json_object(path)
            model = yield from self._on_runner(lambda: describe_model(path.name, document))
        except InputError as error:
            yield self._refusal(error)
            return
        values[self._visit].uploaded = model
        choices = [(_upload_label(model), UPLOADED), *self._menu.items()]
        yield {self._model: gr.update(choices=choices, value=UPLOADED)}
        yield from self._update(
            {**values, self._model: UPLOADED}
        )  # a second upload leaves the menu unchanged

    def _on_runner(self, describe: Callable[[], ModelFacts]) -> Generator[Updates, None, ModelFacts]:
        """Building a model, even an empty one, changes global settings of torch that a run relies on."""
        found: list[ModelFacts] = []

        def experiment(watch: Watch) -> Generator[Run, None, None]:
            watch(Progress("Reading the model's config"))
            found.append(describe())
            yield from ()  # the result is not a run

        job = self._services.runner.submit(experiment)
        state = job.state
        try:
            while not state.finished:
                if (state := job.wait(state, PATIENCE_SECONDS)).progress:
                    yield {self._notice: notices.progress(state.progress)}
        finally:
            job.cancel()
        if not found:
            raise InputError(state.error or "The model could not be read. Choose it again.")
        return found[0]

    def _refusal(self, error: InputError) -> Updates:
        return {self._notice: notices.error(str(error))}


def _upload_label(model: ModelFacts) -> str:
    return f"{model.name} (uploaded)"
