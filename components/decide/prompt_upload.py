"""The controls for a visitor's own prompt set: the fields `source` and `column`."""

import gradio as gr

from kvlens.errors import InputError
from kvlens.inputs.promptsets import Prompt, parse_prompt_set
from kvlens.inputs.textfiles import read_text

from ..shell import notices
from ..shell.page import Visit
from ..shell.theme import live_panel
from ..shell.uploads import Upload
from ..shell.view import Looks, View

_SHIPPED = notices.note("Using the shipped passages: prose, code, dialogue, German and more.")


class PromptUpload:
    def __init__(self, view: View, label: str) -> None:
        self._view = view
        with gr.Row():
            button = view.upload_button(label, self._take, size="sm", min_width=120)
            view.form.add("source", button, "Prompt set", optional=True)
            self._forget = view.button(
                "Use shipped ones", self._drop, size="sm", min_width=120, visible=False
            )
        live_panel(f"{view.name}-source", _SHIPPED, elem_classes="notice-line")

    def lay_out_column(self, label: str) -> None:
        self._view.form.text("column", label, hint="found by itself")

    def prompts(self, visit: Visit) -> list[Prompt] | None:
        """None stands for the shipped passages."""
        if (upload := visit.upload("source")) is None:
            return None
        return parse_prompt_set(upload.read(read_text), upload.name, visit.values["column"])

    def looks(self, visit: Visit) -> Looks:
        return {self._forget: {"visible": bool(visit.values["source"])}}

    def changed(self, visit: Visit, names: list[str]) -> None:
        if {"source", "column"} & set(names):
            self._describe(visit)

    def _describe(self, visit: Visit) -> None:
        try:
            line = _SHIPPED
            if (prompts := self.prompts(visit)) is not None:
                count = f"{len(prompts):,} prompt{'s' * (len(prompts) != 1)}"
                line = notices.note(f"Using {visit.uploads['source'].name}: {count}.")
        except InputError as error:
            line = notices.error(str(error))
        self._view.show(visit, source=line)

    def _take(self, visit: Visit, upload: Upload) -> None:
        """One that cannot be read is kept too, so that Run never falls back on the file before it."""
        is_same = visit.values["source"] == upload.mark
        visit.keep("source", upload)
        if is_same:  # uploaded again after a restart
            self._describe(visit)

    def _drop(self, visit: Visit) -> None:
        visit.uploads.clear()
        visit.set({"source": ""})
