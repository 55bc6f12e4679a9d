"""The control for a visitor's own prompt set."""

from dataclasses import dataclass
from pathlib import Path

import gradio as gr

from kvlens.errors import InputError
from kvlens.inputs.promptsets import parse_prompt_set
from kvlens.inputs.textfiles import read_text

from ..shell import notices
from ..shell.job_view import Updates
from ..shell.theme import QUIET, panel
from ..shell.values import Values

_SHIPPED = notices.note("Using the shipped passages: prose, code, dialogue, German and more.")


@dataclass(frozen=True)
class Upload:
    name: str
    text: str


class PromptUpload:
    def __init__(self, view: str, label: str) -> None:
        self.upload = gr.State(None)
        with gr.Row():
            self._open = gr.UploadButton(label, size="sm", min_width=120)
            self._forget = gr.Button("Use shipped ones", size="sm", min_width=120, visible=False)
        self._source = panel(_SHIPPED, elem_id=f"{view}-source", elem_classes="notice-line")

    def lay_out_column(self, label: str) -> None:
        self._column = gr.Textbox(label=label, placeholder="found by itself", max_lines=1)
        self.inputs = {self.upload, self._column}
        outputs = [self.upload, self._source, self._forget]
        self._open.upload(self._read, [self._open, self._column], outputs, **QUIET)
        self._forget.click(lambda: self._use(None, _SHIPPED), None, outputs, **QUIET)

    def prompts(self, values: Values) -> list[str] | None:
        """None stands for the shipped passages."""
        upload = values[self.upload]
        return parse_prompt_set(upload.text, upload.name, values[self._column]) if upload else None

    def _read(self, path: str, column: str | None) -> Updates:
        # The file is left for Gradio to delete: visitors who upload the same handout share its path.
        try:
            upload = Upload(Path(path).name, read_text(path))
        except InputError as error:
            return {self._source: notices.error(str(error))}
        try:
            count = len(parse_prompt_set(upload.text, upload.name, column))
        except InputError as error:  # kept all the same, since naming its column may be all that it needs
            return self._use(upload, notices.error(str(error)))
        return self._use(upload, notices.note(f"Using {upload.name}: {count:,} prompt{'s' * (count != 1)}."))

    def _use(self, upload: Upload | None, notice: str) -> Updates:
        return {self.upload: upload, self._source: notice, self._forget: gr.update(visible=bool(upload))}
