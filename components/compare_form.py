"""The Compare tab's controls, and the settings that they stand for."""

from dataclasses import dataclass
from typing import Any

import gradio as gr
from pydantic import ValidationError

from kvlens import presets
from kvlens.engines import memory_need
from kvlens.errors import InputError, describe_invalid
from kvlens.runs import CompareSettings
from kvlens.textfiles import normalize_line_ends, read_text
from kvlens.units import format_bytes

from . import notices
from .lane_controls import OFF, LaneControls, Values, takes_scales, unavailable_backends
from .services import Services
from .streaming import live_panel
from .theme import panel

DEFAULT_LANES = (("quanto", 2), ("packed", 2), (OFF, None))
DEFAULT_NEW_TOKENS = 96
MAX_NEW_TOKENS = 1024
MAX_PROMPT_CHARACTERS = 1_000_000  # beyond any model's context; it spares the tokenizer and the browser
OWN_TEXT = "own"
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}


@dataclass(frozen=True)
class Order:
    """A comparison as it was asked for."""

    settings: CompareSettings
    calibrated: frozenset[int]  # the places in `settings.caches` that still need their scales


class CompareForm:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._models = {
            f"{model.name} · needs {format_bytes(memory_need(model.parameters))}": model.id
            for model in presets.models()
        }
        self._prompts = {preset.name: preset for preset in presets.prompts()}
        self._lay_out_main()
        with gr.Accordion("Advanced", open=False, elem_classes="advanced"):
            self._lay_out_advanced()
        self._preset.input(self._fill_prompt, self._preset, self._prompt, **QUIET)
        self._prompt.blur(self._name_prompt, self._prompt, self._preset, **QUIET)
        self._upload.upload(
            self._read_prompt, self._upload, [self._prompt, self._preset, self.notice], **QUIET
        )

    def _lay_out_main(self) -> None:
        first = next(iter(self._prompts.values()))
        self._model = gr.Dropdown(
            list(self._models.items()),
            value=next(iter(self._models.values())),
            label="Model",
            info="Or type a Hub id or a folder." if self._services.local else None,
            allow_custom_value=self._services.local,
        )
        with gr.Row(elem_classes="prompt-row"):
            self._preset = gr.Dropdown(
                [
                    *((preset.title, name) for name, preset in self._prompts.items()),
                    ("Your own text", OWN_TEXT),
                ],
                value=first.name,
                label="Prompt",
                filterable=False,
                min_width=120,
            )
            self._upload = gr.UploadButton("Upload", size="sm", scale=0, min_width=64)
        self._prompt = gr.Textbox(
            first.text, label="Prompt text", show_label=False, lines=13, max_lines=13, autoscroll=False
        )
        panel('<p class="field-title">Caches to set against the reference</p>')
        self.lanes = [LaneControls(place, *lane) for place, lane in enumerate(DEFAULT_LANES, start=1)]
        if unavailable := unavailable_backends():
            panel(unavailable)
        with gr.Row(elem_classes="actions"):
            self.run = gr.Button("Run", variant="primary", scale=2, min_width=80)
            self.stop = gr.Button("Stop", interactive=False, scale=1, min_width=80)
        self.notice = live_panel("notice")

    def _lay_out_advanced(self) -> None:
        self._length = gr.Slider(
            1, MAX_NEW_TOKENS, DEFAULT_NEW_TOKENS, step=1, precision=0, label="New tokens"
        )
        self._temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature (0 is greedy)")
        self._seed = gr.Number(0, precision=0, label="Seed")
        self._raw = gr.Checkbox(label="Skip the chat template")
        self._ignore_eos = gr.Checkbox(label="Keep writing past the end of the answer")
        for lane in self.lanes:
            lane.lay_out_options()
        self.calibrate = gr.Button("Calibrate FP8 scales", size="md")

    @property
    def inputs(self) -> set[Any]:
        own = {
            self._model,
            self._prompt,
            self._length,
            self._temperature,
            self._seed,
            self._raw,
            self._ignore_eos,
        }
        return own.union(*(lane.inputs for lane in self.lanes))

    def model(self, values: Values) -> str:
        typed = values[self._model]  # a menu that takes free text may hand back a choice's label
        return self._services.allowed_model(self._models.get(typed, typed))

    def order(self, values: Values) -> Order:
        """Checks what the page sent: nothing that only the browser enforces can be relied on."""
        specs = {lane: spec for lane in self.lanes if (spec := lane.spec(values))}
        if not specs:
            raise InputError("There is nothing to compare. Choose a backend for at least one lane.")
        prompt = _checked_prompt(values[self._prompt] or "")
        preset = self._prompts.get(self._name_prompt(prompt))
        fields = {
            "model": self.model(values),
            "prompt": prompt,
            "caches": [self._services.allowed_spec(spec) for spec in specs.values()],
            "raw": values[self._raw],
            "max_new_tokens": values[self._length],
            "ignore_eos": values[self._ignore_eos],
            "temperature": values[self._temperature],
            "seed": values[self._seed] or 0,
            "preset": preset and preset.name,
            "expected_answer": preset and preset.answer,
            "device": self._services.device,
            "engine": self._services.engine,
        }
        try:
            settings = CompareSettings.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"A setting under Advanced is not valid ({describe_invalid(error)}).") from error
        return Order(settings, frozenset(i for i, lane in enumerate(specs) if lane.wants_calibration(values)))

    def lane_for_scales(self, values: Values) -> LaneControls:
        """A lane that takes scales already, else a free one, else the last."""
        fitting = [lane for lane in self.lanes if takes_scales(values[lane.backend])]
        free = [lane for lane in self.lanes if values[lane.backend] == OFF]
        return (fitting[::-1] or free or self.lanes[::-1])[0]

    def _fill_prompt(self, name: str) -> Any:
        return self._prompts[name].text if name in self._prompts else gr.skip()

    def _name_prompt(self, text: str | None) -> str:
        """A preset that was edited is no longer that preset, and its answer is not looked for."""
        names = {preset.text: name for name, preset in self._prompts.items()}
        return names.get((text or "").strip(), OWN_TEXT)

    def _read_prompt(self, path: str) -> tuple[Any, Any, str]:
        try:
            text = _checked_prompt(read_text(path))
        except InputError as error:
            return gr.skip(), gr.skip(), notices.error(str(error))
        return text, self._name_prompt(text), ""


def _checked_prompt(text: str) -> str:
    if not text.strip():
        raise InputError("The prompt is empty. Type one, upload a text file or choose a preset.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The prompt is over {MAX_PROMPT_CHARACTERS:,} characters long. Use a shorter one.")
    return normalize_line_ends(text)
