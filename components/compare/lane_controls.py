"""The controls that make one cache spec. Every menu follows from the backend registry."""

from functools import cache
from typing import Any

import gradio as gr

from kvlens.caches import BACKENDS, unavailable_reason
from kvlens.caches.registry import LANES
from kvlens.caches.spec import parse_lane
from kvlens.errors import InputError

from ..shell.theme import HTML, QUIET, panel, template
from ..shell.values import Values

OFF = "none"
DEFAULT = "default"  # leaves an option out of the spec, since its default may depend on the width
_NUMBERS = {"group": "Group", "residual": "Residual", "window": "Window", "sinks": "Sinks"}
_HTML = template("lanes")
_MENUS = {"axis_key": "Key axis", "axis_value": "Value axis"}


@cache
def _reasons() -> dict[str, str | None]:
    return {name: unavailable_reason(name) for name, backend in LANES.items() if not backend.follows_dtype}


def offered_backends() -> list[str]:
    return [name for name in _offered_lanes() if not LANES[name].runtime]


def _offered_lanes() -> list[str]:
    return [name for name, reason in _reasons().items() if reason is None]


def unavailable_backends() -> str:
    """Gradio's menus cannot grey out a choice, so those backends stand below them, with the fix."""
    return _HTML.unavailable(_reasons())


class LaneControls:
    def __init__(self, position: int, backend: str, bits: int | None = None, local: bool = True) -> None:
        """Lays out the backend and the width; `lay_out_options` does the rest, under Advanced."""
        self.position = position
        self._offered = _offered_lanes() if local else offered_backends()
        self._first = backend if backend in _offered_lanes() else OFF
        with gr.Row(elem_classes="lane-row"):
            panel(HTML.swatch(position), elem_classes="lane-swatch")
            self.backend = gr.Dropdown(
                [OFF, *self._offered],
                value=self._first,
                label=f"Lane {position} backend",
                show_label=False,
                filterable=False,
                min_width=80,
                scale=3,
            )
            self.bits = gr.Dropdown(
                label=f"Lane {position} bits",
                show_label=False,
                filterable=False,
                min_width=80,
                scale=2,
                **_bits_menu(self._first, bits),
            )

    def lay_out_options(self) -> None:
        shown = self._options(self._first)
        with gr.Column(elem_classes="lane-options", min_width=0, **shown["box"]) as box:
            self._parts: dict[str, Any] = {"box": box, "heading": panel(**shown["heading"])}
            with gr.Row():
                for name, label in _NUMBERS.items():
                    self._parts[name] = gr.Textbox(label=label, max_lines=1, min_width=110, **shown[name])
                for name, label in (_MENUS | {"value_bits": "Value bits"}).items():
                    self._parts[name] = gr.Dropdown(
                        label=label, filterable=False, min_width=110, **shown[name]
                    )
            self._parts["more"] = gr.Textbox(
                label=f"More options for lane {self.position}", max_lines=1, **shown["more"]
            )
            self.calibrated = self._parts["calibrated"] = gr.Checkbox(
                label="Use calibrated scales", **shown["calibrated"]
            )
        self.backend.input(self._follow_backend, [self.backend, self.bits], self.outputs[1:], **QUIET)

    @property
    def outputs(self) -> list[Any]:
        return [self.backend, self.bits, *self._parts.values()]

    def show(self, spec: str, calibrated: bool = False) -> dict[Any, Any]:
        """Updates that set the controls to a spec that has been checked, or to OFF."""
        head, _, options = spec.partition(",")
        name = head.partition(":")[0]
        bits = None if spec == OFF else parse_lane(spec).backend.bits
        if name not in (OFF, *self._offered):
            raise InputError(f"A lane cannot be {name} here.")
        shown = self._options(name)
        shown["more"]["value"], shown["calibrated"]["value"] = options, calibrated
        if bits and bits.keys != bits.values:
            shown["value_bits"]["value"] = str(bits.values)
        updates = [{"value": name}, _bits_menu(name, bits.keys if bits else None)]
        updates += [shown[part] for part in self._parts]
        return {control: gr.update(**update) for control, update in zip(self.outputs, updates, strict=True)}

    @property
    def inputs(self) -> set[Any]:
        fields = (part for name, part in self._parts.items() if name not in ("box", "heading"))
        return {self.backend, self.bits, *fields}

    def spec(self, values: Values) -> str | None:
        """As the visitor set it, and not yet checked. None when the lane is off."""
        backend, bits = values[self.backend], values[self.bits]
        if backend not in LANES:
            return None
        chosen = {name: str(values[self._parts[name]] or "").strip() for name in (*_NUMBERS, *_MENUS, "more")}
        value_bits = values[self._parts["value_bits"]]
        if LANES[backend].separate_widths and value_bits not in (None, DEFAULT):
            bits = f"k{bits}v{value_bits}"
        options = [
            f"{name}={chosen[name]}"
            for name in LANES[backend].options()
            if chosen.get(name, "") not in ("", DEFAULT)
        ]
        head = f"{backend}:{bits}" if bits else backend
        return ",".join(part for part in (head, *options, chosen["more"].strip(", ")) if part)

    def wants_calibration(self, values: Values) -> bool:
        return bool(values[self.calibrated]) and takes_scales(values[self.backend])

    def _follow_backend(self, backend: str, bits: int | None) -> list[dict[str, Any]]:
        shown = self._options(backend)
        return [gr.update(**_bits_menu(backend, bits)), *(gr.update(**shown[name]) for name in self._parts)]

    def _options(self, name: str) -> dict[str, dict[str, Any]]:
        """How each of the Advanced controls looks for this backend."""
        backend = LANES.get(name)
        options = backend.options() if backend else {}
        others = [f"{option}=" for option in options if option not in _NUMBERS | _MENUS]
        widths = sorted(backend.widths, reverse=True) if backend else []
        shown: dict[str, dict[str, Any]] = {
            "box": {"visible": backend is not None},
            "heading": {"value": _HTML.summary(self.position, name, backend)},
            "more": {
                "value": "",
                "visible": backend is not None and not backend.runtime,
                "placeholder": ", ".join([*others, "blocklist=0+1"]),
            },
            "calibrated": {"visible": takes_scales(name)},
            "value_bits": {
                "choices": [("as keys", DEFAULT), *((_width(bits), str(bits)) for bits in widths)],
                "value": DEFAULT,
                "visible": backend is not None and backend.separate_widths,
            },
        }
        for key in _NUMBERS:
            option = options.get(key)
            shown[key] = {
                "value": "",
                "visible": key in options,
                "placeholder": option and str(option.default),
            }
        for key in _MENUS:
            choices = (options[key].choices or ()) if key in options else ()
            shown[key] = {
                "value": DEFAULT,
                "visible": key in options,
                "choices": [DEFAULT, *map(str, choices)],
            }
        return shown


def takes_scales(name: str) -> bool:
    return name in BACKENDS and "scales" in BACKENDS[name].options()


def _width(bits: int) -> str:
    return "1 bit" if bits == 1 else f"{bits} bits"


def _bits_menu(name: str, wanted: int | None) -> dict[str, Any]:
    """Keeps the width where the backend has it, so that two backends are compared like for like."""
    widths = LANES[name].widths if name in LANES else ()
    return {
        "choices": [(_width(bits), bits) for bits in sorted(widths, reverse=True)],
        "value": wanted if wanted in widths else next(iter(widths), None),
        "interactive": len(widths) > 1,
    }
