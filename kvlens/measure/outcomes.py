"""Whether a cache's reply still does what the reference's does."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvlens.measure.answers import contains_answer
from kvlens.runs.outcomes import Check, Outcome

LOOP_COPIES, LOOP_TOKENS = 3, 32  # a loop is at least this many copies of something, and this long
PATIENCE = 2  # a reply never finishes if it is unfinished at this many times the reference's length
_OPENING = re.compile(r'\{\s*["}]|\[\s*[{"]|\A\s*\[')
_STRAY = re.compile(r'\s*([}\]]|,\s*")')  # after a value, it shows that a bracket was closed too early
_WRAPPING = re.compile(r"```\w*|<[^<>]{1,30}>|\[TOOL_CALLS\]|[\s,;]")


class Reply(NamedTuple):
    text: str
    token_ids: Sequence[int]
    ended: bool  # by itself, and not at a limit


class _Json(NamedTuple):
    values: list[Any]
    is_bare: bool  # no prose stands around them

    @property
    def calls(self) -> list[tuple[str, Any]]:
        items = (item for value in self.values for item in (value if isinstance(value, list) else [value]))
        return [call for item in items if (call := _as_call(item))]


def judge(reply: Reply, reference: Reply, answer: str | None = None, logged: str = "") -> Outcome:
    """Nothing that the reference also gets wrong is held against the reply. `logged` is the reply in the
    user's file, which shows where the reference's call is the wrong one."""
    passed, theirs = _checks(reply, reference, answer), _checks(reference, reference, answer)
    if "same_function" in passed and (wanted := _calls_in(logged)):
        called = _calls_in(reference.text)
        if _names(called) != _names(wanted) or called != wanted == _calls_in(reply.text):
            del passed["same_function"], passed["same_arguments"]
    lost = [check for check in passed if theirs[check] and not passed[check]]
    if "finishes" in lost and len(reply.token_ids) < PATIENCE * len(reference.token_ids):
        lost.remove("finishes")
    gained = [check for check in passed if passed[check] and not theirs[check]]
    return Outcome(passed=passed | {"same_reply": reply.text == reference.text}, lost=lost, gained=gained)


def _checks(reply: Reply, reference: Reply, answer: str | None) -> dict[Check, bool]:
    checks: dict[Check, bool] = {}
    ours, theirs = _json_in(reply.text), _json_in(reference.text)
    # A reply that a limit cut off, before it was much longer than the reference's, might yet have closed.
    was_cut = not reply.ended and len(reply.token_ids) < PATIENCE * len(reference.token_ids)
    if theirs and (ours or not was_cut):
        if theirs.calls:
            calls = _calls_in(reply.text)
            checks["parses"] = bool(calls)
            checks["same_function"] = _names(calls) == _names(theirs.calls)
            checks["same_arguments"] = calls == theirs.calls
        elif theirs.is_bare:
            checks["parses"] = ours is not None and ours.is_bare
            checks["same_arguments"] = ours == theirs
    if answer is not None:
        checks["answer"] = contains_answer(reply.text, answer)
    return checks | {"no_loop": not loops(reply.token_ids), "finishes": reply.ended}


def loops(token_ids: Sequence[int]) -> bool:
    for period in range(1, len(token_ids) // LOOP_COPIES + 1):
        repeated = 0
        for earlier, token in zip(token_ids, token_ids[period:], strict=False):
            repeated = repeated + 1 if token == earlier else 0
            if period + repeated >= max(LOOP_COPIES * period, LOOP_TOKENS):
                return True
    return False


def _json_in(text: str) -> _Json | None:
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
    return _Json(values, not _WRAPPING.sub("", prose + text[at:])) if values else None


def _calls_in(text: str) -> list[tuple[str, Any]]:
    found = _json_in(text)
    return found.calls if found else []


def _names(calls: list[tuple[str, Any]]) -> list[str]:
    return [name for name, _ in calls]


def _as_call(item: Any) -> tuple[str, Any] | None:
    match item.get("function", item) if isinstance(item, dict) else None:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            return name, arguments
    return None
