"""The Recall view."""

import gradio as gr

from kvlens.experiments.recall import recall
from kvlens.runner import Task
from kvlens.runs.recall import DEFAULT_CACHES, DEFAULT_DEPTHS, DEFAULT_LENGTHS, DEFAULT_TEXTS, RecallSettings

from ..shell import limits
from ..shell.menus import ModelMenu, cache_menu
from ..shell.run_view import RunView
from ..shell.services import Services
from ..shell.values import Values

_INTRODUCTION = (
    "A cache can write fluent text and still lose the one number that you needed. Recall hides facts at "
    "several depths of long texts, among others like them, and asks for each through every cache. The "
    "reference's grid stands beside theirs, so you can tell the model's own misses from a cache's."
)


class RecallView:
    def __init__(self, services: Services) -> None:
        self._services, view = services, RunView(services, "recall")
        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes="controls", min_width=0):
                self.model = ModelMenu(services, "Model for recall")
                self.caches = cache_menu("Caches for recall", DEFAULT_CACHES)
                self.lengths = gr.Textbox(
                    label="Text lengths, in tokens", placeholder=_listed(DEFAULT_LENGTHS), max_lines=1
                )
                self.depths = gr.Textbox(_listed(DEFAULT_DEPTHS), label="Depths, in percent", max_lines=1)
                with gr.Row():
                    self.texts = gr.Number(DEFAULT_TEXTS, label="Facts in a cell", min_width=80)
                    self.seed = gr.Number(0, label="Seed of the facts", min_width=80)
                view.lay_out_actions("Run recall")
            with gr.Column(min_width=0):
                view.lay_out_results("Recall", _INTRODUCTION)
        view.connect(
            {self.model.control, self.caches, self.lengths, self.depths, self.texts, self.seed}, self.order
        )

    def order(self, values: Values) -> Task:
        services, caches = self._services, values[self.caches] or []
        services.check_limit("caches in a recall test", len(caches), limits.RECALL_CACHES)
        settings = RecallSettings.model_validate(
            {
                "model": self.model.chosen(values),
                "caches": [services.allowed_spec(cache) for cache in caches],
                "lengths": str(values[self.lengths] or "").strip() or None,
                "depths": str(values[self.depths] or ""),
                "texts": values[self.texts],
                "seed": values[self.seed] or 0,
                "device": services.device,
                "engine": services.engine,
            }
        )
        lengths = settings.lengths or DEFAULT_LENGTHS
        services.check_limit("tokens in a text", max(lengths), limits.RECALL_LENGTH)
        services.check_limit("tokens in all texts", settings.texts * sum(lengths), limits.RECALL_TOKENS)
        services.check_limit(
            "facts", settings.texts * len(lengths) * len(settings.depths), limits.RECALL_FACTS
        )
        return Task(recall, settings, shared=True, long=True)


def lay_out(services: Services) -> None:
    RecallView(services)


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
