"""Sweep: many caches over many prompts, and the one to use."""

from contextlib import suppress
from typing import Any

import gradio as gr
from pydantic import ValidationError

from kvlens.experiments.sweep import sweep
from kvlens.experiments.sweep.grid import caches_of, separate_widths
from kvlens.folders import cache_folder
from kvlens.runner import Task
from kvlens.runs.sweep import KL_LIMIT, PROMPT_TOKENS, SCORED_TOKENS, USUAL_PROMPTS, SweepRun, SweepSettings

from ..shell import limits
from ..shell.menus import ModelMenu, cache_menu
from ..shell.run_view import RunView, Visit
from ..shell.services import Services
from ..shell.theme import QUIET
from ..shell.values import Values
from .prompt_upload import PromptUpload

_INTRODUCTION = (
    "One text is an anecdote. A sweep feeds the same prompts through every cache, measures how far each "
    "one's predictions move from those of the full-precision cache, and draws that against its size. It ends "
    "by naming the cache to use: overall, and in transformers, llama.cpp and vLLM. Points appear as they "
    "are measured; the whole default sweep takes a few minutes."
)


class SweepView:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._view = view = RunView(services, "sweep")
        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes="controls", min_width=0):
                self._lay_out_controls()
                view.lay_out_actions("Run sweep")
            with gr.Column(min_width=0):
                view.lay_out_results("Sweep", _INTRODUCTION)
        inputs = {self._model.control, self._caches, self._key_bits, self._value_bits, *self._own.inputs}
        inputs |= {self._count, self._prompt_tokens, self._scored_tokens, self._limit}
        view.connect(inputs | {self._speed, self._fresh}, self._order)
        self._limit.input(
            self._recommend_again, [view.visit, self._limit], view.report, trigger_mode="always_last", **QUIET
        )

    def _lay_out_controls(self) -> None:
        self._model = ModelMenu(self._services, "Model to sweep")
        self._caches = cache_menu("Caches to sweep", [], info="Leave it empty for every backend and width.")
        self._limit = gr.Number(
            KL_LIMIT, label="KL limit for the recommendation", info="Mean KL, in nats.", step=0.001
        )
        self._own = PromptUpload("sweep", "Upload a prompt set")
        with gr.Row():
            self._count = gr.Number(USUAL_PROMPTS, label="Prompts to score", precision=0, min_width=70)
            self._prompt_tokens = gr.Number(
                PROMPT_TOKENS, label="Tokens prefilled", precision=0, min_width=70
            )
            self._scored_tokens = gr.Number(SCORED_TOKENS, label="Tokens scored", precision=0, min_width=70)
        with gr.Accordion("Keys against values, and more", open=False):
            hint = "Each is paired with each width of the values."
            self._key_bits = gr.CheckboxGroup(separate_widths(), label="Key bits to sweep", info=hint)
            self._value_bits = gr.CheckboxGroup(separate_widths(), label="Value bits to sweep")
            self._own.lay_out_column("Column of the prompt set")
            self._speed = gr.Checkbox(True, label="Time each cache too")
            self._fresh = gr.Checkbox(label="Measure finished cells again", visible=self._services.local)

    def _order(self, values: Values) -> Task:
        services, upload = self._services, values[self._own.upload]
        services.check_limit("caches in a sweep", len(values[self._caches] or []), limits.SWEEP_CACHES)
        settings = SweepSettings(
            model=self._model.chosen(values),
            caches=[services.allowed_spec(spec) for spec in values[self._caches] or []],
            key_bits=values[self._key_bits] or [],
            value_bits=values[self._value_bits] or [],
            prompts=self._own.prompts(values),
            source=upload.name if upload else "",
            count=values[self._count] if services.local or values[self._count] is not None else USUAL_PROMPTS,
            prompt_tokens=values[self._prompt_tokens],
            scored_tokens=values[self._scored_tokens],
            kl_limit=values[self._limit],
            speed=values[self._speed],
            cells=str(cache_folder() / "sweeps") if services.local else None,
            fresh=services.local and values[self._fresh],
            device=services.device,
            engine=services.engine,
        )
        caches, count = len(caches_of(settings)), settings.count or 0
        services.check_limit("caches in a sweep", caches, limits.SWEEP_CACHES)
        services.check_limit("prompts in a sweep", count, limits.SWEEP_PROMPTS)
        services.check_limit("prefilled tokens", settings.prompt_tokens, limits.SWEEP_PROMPT_TOKENS)
        services.check_limit("scored tokens", settings.scored_tokens, limits.SWEEP_SCORED_TOKENS)
        work = caches * count * (settings.prompt_tokens + settings.scored_tokens)
        services.check_limit("tokens over all caches and prompts", work, limits.SWEEP_TOKENS)
        return Task(sweep, settings, shared=upload is None, long=True)

    def _recommend_again(self, visit: Visit, limit: float) -> Any:
        """Another limit needs no new measurement."""
        if isinstance(visit.run, SweepRun) and visit.run.status != "running":
            with suppress(ValidationError):  # half typed
                visit.run = visit.run.with_limit(limit)
                return self._view.payload(visit)
        return gr.skip()


def lay_out(services: Services) -> None:
    SweepView(services)
