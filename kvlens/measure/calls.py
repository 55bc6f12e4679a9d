"""The JSON and the tool calls in a reply."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

_OPENING = re.compile(r'\{\s*["}]|\[\s*[{"]|\A\s*\[')
_STRAY = re.compile(r'\s*([}\]]|,\s*")')  # after a value, it shows that a bracket was closed too early
_WRAPPING = re.compile(r"```\w*|<[^<>]{1,30}>|\[TOOL_CALLS\]|[\s,;]")

Calls = list[tuple[str, Any]]  # each function's name, and its arguments


class Json(NamedTuple):
    values: list[Any]
    is_bare: bool  # no prose stands around them

    @property
    def calls(self) -> Calls:
        items = (item for value in self.values for item in (value if isinstance(value, list) else [value]))
        return [call for item in items if (call := _as_call(item))]


def json_in(text: str) -> Json | None:
    """None if it has none, or if any of it is broken."""
    text = text.rpartition("</think>")[2]
    values, prose, at = [], "", 0
    while opening := _OPENING.search(text, at):
        start = opening.start() + len(opening[0]) - len(opening[0].lstrip())
        prose += text[at:start]
        try:
            value, at = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            if text.startswith("[TOOL_CALLS]", start):
                at = start + len("[TOOL_CALLS]")
                continue
            return None
        if _STRAY.match(text, at):
            return None
        values.append(value)
    return Json(values, not _WRAPPING.sub("", prose + text[at:])) if values else None


def json_calls(text: str) -> Calls:
    found = json_in(text)
    return found.calls if found else []


def other_calls(text: str, tools: Sequence[str]) -> Calls:
    """Calls in a model's own syntax, such as `f(a=1)` or `<function=f>`. There are too many of those to
    parse, so the arguments are all the text up to the next call, without its spaces."""
    if not tools:
        return []
    name = "|".join(map(re.escape, tools))
    pieces = re.split(rf"""\b({name})(?=[({{<>\[]|\n<|">)""", text.rpartition("</think>")[2])
    return [(name, "".join(rest.split())) for name, rest in zip(pieces[1::2], pieces[2::2], strict=True)]


def names_of(calls: Calls) -> list[str]:
    return [name for name, _ in calls]


def _as_call(item: Any) -> tuple[str, Any] | None:
    match item.get("function", item) if isinstance(item, dict) else None:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            return name, arguments
    return None
