"""The "Pick for me" view."""

from typing import Any

import gradio as gr

from kvlens.errors import InputError
from kvlens.experiments.tune import tune
from kvlens.runner import Task
from kvlens.runs.plan import parse_size
from kvlens.runs.tune import (
    DEFAULT_LIKE,
    DEFAULT_TEXTS,
    PROMPT_TOKENS,
    SCORED_TOKENS,
    USUAL_CONTEXT,
    TuneSettings,
)

from ..shell import limits
from ..shell.menus import ModelMenu
from ..shell.run_view import RunView
from ..shell.services import Services
from ..shell.theme import QUIET
from ..shell.values import Values
from .prompt_upload import PromptUpload

# The setting, its name in the menu, and an example.
_GOALS = (
    ("like", "The bytes of a spec", DEFAULT_LIKE),
    ("bits", "Bits per value", "4"),
    ("memory", "A memory budget", "20MiB"),
    ("max_kl", "A KL limit", "0.005"),
)
_INTRODUCTION = (
    "Layers differ a great deal in how much rounding they can bear, and so do keys and values. Give a size "
    "or a KL limit, and KV Lens measures each layer, spends the bits where they matter, and hands you a spec "
    "for make_cache. Its figures come from texts that it did not tune on. It takes a few minutes on a CPU."
)


class TuneView:
    def __init__(self, services: Services) -> None:
        self._services, view = services, RunView(services, "tune")
        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes="controls", min_width=0):
                self._lay_out_controls()
                view.lay_out_actions("Pick a cache")
            with gr.Column(min_width=0):
                view.lay_out_results("Pick for me", _INTRODUCTION)
        examples = {name: example for name, _, example in _GOALS}
        self.goal.select(lambda goal: examples.get(goal, ""), self.goal, self.amount, **QUIET)
        view.connect(
            {self.model.control, self.goal, self.amount, *self.own.inputs, *self.counts.values()}, self.order
        )

    def _lay_out_controls(self) -> None:
        self.model = ModelMenu(self._services, "Model to tune")
        self.goal = gr.Dropdown([(title, name) for name, title, _ in _GOALS], label="Goal", filterable=False)
        self.amount = gr.Textbox(DEFAULT_LIKE, label="Its spec or amount", max_lines=1)
        with gr.Row():
            self.counts: dict[str, Any] = {
                "tokens": gr.Textbox(
                    label="Context for the size", placeholder=str(USUAL_CONTEXT), min_width=80
                ),
                "batch": gr.Number(1, label="Batch for the size", min_width=80),
            }
        self.own = PromptUpload("tune", "Tune on my prompts")
        with gr.Accordion("Texts to tune on", open=False):
            self.own.lay_out_column("Column to tune on")
            self.counts |= {
                "texts": gr.Number(DEFAULT_TEXTS, label="Texts, half of them held out"),
                "prompt_tokens": gr.Number(PROMPT_TOKENS, label="Prompt tokens in each text"),
                "scored_tokens": gr.Number(SCORED_TOKENS, label="Scored tokens in each text"),
                "seed": gr.Number(0, label="Seed of the split"),
            }

    def order(self, values: Values) -> Task:
        services, goal = self._services, values[self.goal]
        amount: str | int = str(values[self.amount] or "").strip()
        if not amount or goal not in (name for name, _, _ in _GOALS):
            raise InputError("There is no goal. Choose one, and give its spec or amount.")
        if goal == "like":
            amount = services.allowed_spec(str(amount))
        elif goal == "memory":
            amount = parse_size(str(amount), "memory budget")
        settings = TuneSettings.model_validate(
            {
                **{name: values[box] for name, box in self.counts.items() if values[box] not in (None, "")},
                goal: amount,
                "model": self.model.chosen(values),
                "prompts": self.own.prompts(values),
                "device": services.device,
                "engine": services.engine,
            }
        )
        services.check_limit("texts to tune on", settings.texts, limits.TUNE_TEXTS)
        services.check_limit("prompt tokens in a text", settings.prompt_tokens, limits.TUNE_PROMPT_TOKENS)
        services.check_limit("scored tokens in a text", settings.scored_tokens, limits.TUNE_SCORED_TOKENS)
        return Task(tune, settings, shared=settings.prompts is None, long=True)


def lay_out(services: Services) -> None:
    TuneView(services)
