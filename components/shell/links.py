"""Links that reproduce a view's settings.

The settings follow the `#`, so a prompt in a link reaches no server's log. Opening a link fills in
the controls and runs nothing: what it holds is checked, like any input, when Run is pressed.
"""

import json
import math
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlencode

import gradio as gr

from kvlens.errors import InputError

from . import gradio_private, notices
from .theme import QUIET, panel, static_text
from .values import Updates

Query = Mapping[str, list[str]]
_SETTINGS = (gr.Dropdown, gr.Radio, gr.CheckboxGroup, gr.Checkbox, gr.Number, gr.Slider, gr.Textbox)


@dataclass(frozen=True)
class Linking:
    """How the values of `inputs` become a query, and a query the values of `outputs`."""

    inputs: set[Any]
    describe: Callable[[Mapping[Any, Any]], Mapping[str, Any]]
    outputs: list[Any]
    fill: Callable[[Query], Updates]


class Links:
    def __init__(self) -> None:
        self._views: dict[str, tuple[Linking, gr.HTML, Updates]] = {}

    def line(self) -> gr.HTML:
        """Where a link is shown once it is made."""
        return panel("", static_text("copy_link.js"), html_template="<div></div>", elem_classes="notice-line")

    def offer(self, view: str, linking: Linking, button: gr.Button, line: gr.HTML, notice: gr.HTML) -> None:
        self._views[view] = linking, notice, _tabs_around(button)

        def make(values: Mapping[Any, Any]) -> Updates:
            try:
                query = urlencode({"view": view, **linking.describe(values)}, doseq=True, errors="replace")
            except InputError as error:
                return {notice: notices.error(str(error))}
            return {line: json.dumps({"query": query, "time": time.time()})}

        button.click(make, linking.inputs, [line, notice], **QUIET)

    def listen(self) -> None:
        """Call last, when every view has made its offer."""
        listener = panel("", static_text("open_link.js"), html_template="", elem_classes="unseen")
        outputs = {
            part
            for linking, notice, tabs in self._views.values()
            for part in (*linking.outputs, notice, *tabs)
        }
        listener.submit(self._open, None, list(outputs), **QUIET)

    def _open(self, event: gr.EventData) -> Any:
        query = parse_qs(str(getattr(event, "query", "")), keep_blank_values=True)
        if (view := query.get("view", ["compare"])[0]) not in self._views:
            return gr.skip()
        linking, notice, tabs = self._views[view]
        shown = {group: gr.update(selected=selected) for group, selected in tabs.items()}
        try:
            return shown | linking.fill(query) | {notice: notices.note("These settings are ready to run.")}
        except InputError as error:
            return shown | {notice: notices.error(f"That link does not work here. {error}")}


def by_label(inputs: set[Any], open_ended: Collection[Any] = ()) -> Linking:
    """For a view whose controls stand for themselves. A file that was uploaded is no part of a link.

    The sliders that are `open_ended` grow to take a link's value.
    """
    named = {
        re.sub(r"\W+", "-", control.label.lower()).strip("-"): control
        for control in sorted(inputs, key=gradio_private.place_on_page)
        if isinstance(control, _SETTINGS) and control.label
    }

    def describe(values: Mapping[Any, Any]) -> dict[str, Any]:
        changed = {name: values[part] for name, part in named.items() if values[part] != part.value}
        return {name: "" if value in (None, []) else value for name, value in changed.items()}

    def filled(part: Any, texts: list[str] | None) -> Any:
        if texts and part in open_ended:
            number = _number(part, texts[0], 2**16) or 0
            return gr.update(value=number, maximum=max(number, part.maximum))
        return value_for(part, texts)

    def fill(query: Query) -> Updates:
        return {part: filled(part, query.get(name)) for name, part in named.items()}

    return Linking(set(named.values()), describe, list(named.values()), fill)


def value_for(control: Any, texts: list[str] | None) -> Any:
    """A control's value from a link's texts for it. Without any, the one that it starts with."""
    if texts is None:
        return control.value
    if isinstance(control, gr.Checkbox):
        return texts[0].lower() in ("true", "1")
    if isinstance(control, gr.Textbox):
        return texts[0]
    if isinstance(control, gr.Number | gr.Slider):
        return _number(control, texts[0], control.maximum)
    offered = {str(value): value for _, value in control.choices}
    if not getattr(control, "allow_custom_value", False) and (unknown := set(texts) - {*offered, ""}):
        raise InputError(f"{control.label} has no choice {min(unknown)}.")
    chosen = [offered.get(text, text) for text in texts if text]
    is_list = isinstance(control, gr.CheckboxGroup) or getattr(control, "multiselect", False)
    return chosen if is_list else next(iter(chosen), None)


def _number(control: Any, text: str, high: float | None) -> float | None:
    if not text and isinstance(control, gr.Number):
        return None
    try:
        number = int(text) if text.isdecimal() else float(text)
        low = control.minimum
        if math.isfinite(number) and (low is None or low <= number) and (high is None or number <= high):
            return number
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{control.label} cannot be {text[:40]}.")


def _tabs_around(block: Any) -> Updates:
    """What brings a block to the front: the tab to select in each group around it."""
    tabs = {}
    while (block := block.parent) is not None:
        if isinstance(block, gr.Tab):
            block.id = str(block.label) if block.id is None else block.id
            tabs[block.parent] = block.id
    return tabs
