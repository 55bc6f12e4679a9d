"""The Compare tab's controls, and the settings that they stand for."""

from typing import Any

import gradio as gr

from kvlens import presets
from kvlens.errors import InputError
from kvlens.inputs.textfiles import read_text
from kvlens.runner import Task

from ..shell import limits, links, notices
from ..shell.job_view import JobView, Updates
from ..shell.menus import ModelMenu
from ..shell.services import Services
from ..shell.theme import QUIET, panel
from ..shell.values import Values
from .lane_controls import OFF, LaneControls, takes_scales, unavailable_backends
from .order import checked_prompt, comparison, preset_with_text

DEFAULT_LANES = (("quanto", 2), ("packed", 2), (OFF, None))
DEFAULT_NEW_TOKENS = 96
OWN_TEXT = "own"


class CompareForm:
    def __init__(self, services: Services, view: JobView) -> None:
        self._services = services
        self._prompts = {preset.name: preset for preset in presets.prompts()}
        self._lay_out_main()
        view.lay_out_actions()
        with gr.Accordion("Advanced", open=False, elem_classes="advanced"):
            self._lay_out_advanced()
        self._preset.input(self._fill_prompt, self._preset, self._prompt, **QUIET)
        self._prompt.blur(_name_prompt, self._prompt, self._preset, **QUIET)
        self._upload.upload(
            self._read_prompt, self._upload, [self._prompt, self._preset, view.notice], **QUIET
        )
        self.compare_inputs = {self._model.control, self._prompt, self._options["raw"]}
        self.inputs = self.compare_inputs.union(self._options.values(), *(lane.inputs for lane in self.lanes))
        outputs = [*self.compare_inputs, self._preset, *self._options.values()]
        outputs += [control for lane in self.lanes for control in lane.outputs]
        self.linking = links.Linking(self.inputs, self._describe, outputs, self._fill)

    def _lay_out_main(self) -> None:
        first = next(iter(self._prompts.values()))
        self._model = ModelMenu(self._services)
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
        self.lanes = [
            LaneControls(place, *lane, local=self._services.local)
            for place, lane in enumerate(DEFAULT_LANES, start=1)
        ]
        if unavailable := unavailable_backends():
            panel(unavailable)

    def _lay_out_advanced(self) -> None:
        most = limits.MAX_NEW_TOKENS if self._services.local else limits.PUBLIC_NEW_TOKENS
        self._options: dict[str, Any] = {  # by the setting's name
            "max_new_tokens": gr.Slider(1, most, DEFAULT_NEW_TOKENS, step=1, precision=0, label="New tokens"),
            "temperature": gr.Slider(0, 2, 0, step=0.05, label="Temperature (0 is greedy)"),
            "seed": gr.Number(0, precision=0, label="Seed"),
            "raw": gr.Checkbox(label="Skip the chat template"),
            "ignore_eos": gr.Checkbox(label="Keep writing past the end of the answer"),
        }
        for lane in self.lanes:
            lane.lay_out_options()
        self.calibrate = gr.Button("Calibrate FP8 scales", size="md")

    def model(self, values: Values) -> str:
        return self._model.chosen(values)

    def model_and_prompt(self, values: Values) -> tuple[str, str, bool]:
        """From the values of `compare_inputs`: the model, the prompt, and whether it is raw."""
        prompt = checked_prompt(self._services, values[self._prompt])
        return self.model(values), prompt, bool(values[self._options["raw"]])

    def order(self, values: Values) -> Task:
        specs = {lane: spec for lane in self.lanes if (spec := lane.spec(values))}
        if not specs:
            raise InputError("There is nothing to compare. Choose a backend for at least one lane.")
        options = {name: values[control] or 0 for name, control in self._options.items()}
        options["calibrated"] = [place for place, lane in enumerate(specs) if lane.wants_calibration(values)]
        return comparison(
            self._services, self.model(values), values[self._prompt], [*specs.values()], **options
        )

    def lane_for_scales(self, values: Values) -> LaneControls:
        """A lane that takes scales already, else a free one, else the last."""
        fitting = [lane for lane in self.lanes if takes_scales(values[lane.backend])]
        free = [lane for lane in self.lanes if values[lane.backend] == OFF]
        return (fitting[::-1] or free or self.lanes[::-1])[0]

    def _describe(self, values: Values) -> dict[str, Any]:
        settings = self.order(values).settings.model_dump()
        prompt = {"preset": settings["preset"]} if settings["preset"] else {"prompt": settings["prompt"]}
        changed = {
            name: settings[name] for name, part in self._options.items() if settings[name] != part.value
        }
        lanes = {"cache": settings["caches"], "calibrated": settings["calibrated"]}
        return {"model": settings["model"], **lanes, **changed, **prompt}

    def _fill(self, query: links.Query) -> Updates:
        """Without a prompt, as when a chart's point is clicked, only the model and the lanes change."""
        updates: Updates = {}
        if "model" in query:
            updates[self._model.control] = self._services.allowed_model(query["model"][0])
        if "preset" in query or "prompt" in query:
            text = presets.prompt(query["preset"][0]).text if "preset" in query else query["prompt"][0]
            updates |= {self._prompt: checked_prompt(self._services, text), self._preset: _name_prompt(text)}
            updates |= {part: links.value_for(part, query.get(name)) for name, part in self._options.items()}
        if len(specs := query.get("cache", [])) > len(self.lanes):
            raise InputError(f"Compare has {len(self.lanes)} lanes, and it names {len(specs)} caches.")
        for place, lane in enumerate(self.lanes if specs else ()):
            spec = self._services.allowed_lane(specs[place]) if place < len(specs) else OFF
            updates |= lane.show(spec, calibrated=str(place) in query.get("calibrated", ()))
        return updates

    def _fill_prompt(self, name: str) -> Any:
        return self._prompts[name].text if name in self._prompts else gr.skip()

    def _read_prompt(self, path: str) -> tuple[Any, Any, str]:
        try:
            text = checked_prompt(self._services, read_text(path))
        except InputError as error:
            return gr.skip(), gr.skip(), notices.error(str(error))
        return text, _name_prompt(text), ""


def _name_prompt(text: str | None) -> str:
    preset = preset_with_text(text or "")
    return preset.name if preset else OWN_TEXT
