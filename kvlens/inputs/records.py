"""The prompts or conversations of a JSON or JSON Lines file."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from kvlens.errors import InputError
from kvlens.inputs.chats import is_chat, is_message, read_chat
from kvlens.inputs.found import USUAL_NAMES, Found, expected_answer, find_name, listed
from kvlens.units import counted

_HALVES = (("instruction", "input"), ("context", "question"))  # of one prompt, in order


class Item(NamedTuple):
    place: str  # in the file, for a message
    value: Any  # an InputError for a line that is not JSON


def items_of(text: str, first: int | None = None) -> list[Item] | None:
    """Those of a file that is one JSON document, or the `first` of them; None if it may be JSON Lines."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and (
            re.match(r"\s*(\[|\{\s*\n)", text) and error.msg != "Extra data"
        ):
            raise InputError(f"line {error.lineno} is not valid JSON ({error.msg}). Mend it.") from error
        return None
    if isinstance(whole, dict) and isinstance(whole.get("prompts"), list):
        whole = whole["prompts"]
    values = whole if isinstance(whole, list) else [whole]
    return [Item(f"item {number}", value) for number, value in enumerate(values[:first], 1)]


def lines_of(text: str) -> list[Item]:
    lines = enumerate(text.split("\n"), 1)
    return [Item(f"line {number}", _parsed(line)) for number, line in lines if line.strip()]


def _parsed(line: str) -> Any:
    try:
        return json.loads(line.strip().lstrip("\ufeff").removesuffix(","), strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is too deep or too long")
        return InputError(f"is not valid JSON ({reason}). Put one object on each line.")


def holds_chats(items: list[Item]) -> bool:
    return any(is_chat(item.value) for item in items) or all(is_message(item.value) for item in items)


def read_records(items: list[Item], field: str | None, answers: str | None) -> Found:
    """A bad line among prompts is an error. Logs of conversations are rarely all sound, so there it is
    left out and counted."""
    if items and field is None and all(is_message(item.value) for item in items):
        items = [Item("its list of messages", [item.value for item in items])]
    names = [field] if field else _prompt_fields(items)
    found, fields, left_out, bad = Found([]), Counter[str](), Counter[str](), []
    any_chat = False
    for place, value in items:
        try:
            if isinstance(value, InputError):
                raise value
            chat = _value_of(value, [field]) if field else value
            if isinstance(chat, list | dict) and is_chat(chat):
                any_chat = True
                found.prompts.append(_chat(value | {"messages": chat} if field else chat, left_out))
            else:
                found.prompts.append(_text(value, names, fields))
            answer = _value_of(value, [answers or "answer"])
            is_answer = isinstance(answer, str | int | float) and _is_text(str(answer))
            found.answers.append(expected_answer(str(answer), bool(answers)) if is_answer else None)
        except InputError as error:
            bad.append(f"{place} {error}")
    if bad and not (any_chat and found.prompts):
        raise InputError(bad[0])
    if answers and not any(found.answers):
        raise InputError(f"no item has an answer in a field {answers!r}.")
    if fields:
        found.origin = f"the field{'s' * (len(fields) > 1)} {listed(list(fields))}"
    if bad:
        found.notes.append(
            f"Left out, as unreadable: {len(bad):,} of {len(items):,} entries. First, {bad[0]}"
        )
    if left_out:
        kinds = ", ".join(counted(count, kind) for kind, count in left_out.most_common(8))
        found.notes.append(f"Left out of the messages, since only their text is read: {kinds}.")
    return found


def _chat(value: Any, left_out: Counter[str]) -> Any:
    try:
        return read_chat(value, left_out)
    except InputError as error:
        raise InputError(f"is not a conversation that can be read: {error}.") from error


def _prompt_fields(items: list[Item]) -> list[str]:
    """The usual ones, unless no item has any of them and the first has just one text."""
    objects = [item.value for item in items if isinstance(item.value, dict)]
    if objects and not any(
        is_chat(each) or find_name(list(each), USUAL_NAMES) is not None for each in objects
    ):
        texts = [name for name, value in objects[0].items() if isinstance(value, str)]
        if len(texts) == 1:
            return texts
    return list(USUAL_NAMES)


def _text(value: Any, names: list[str], fields: Counter[str]) -> str:
    if isinstance(value, dict):
        keys = list(value)
        if (chosen := find_name(keys, names)) is None:
            raise InputError(
                f"has no field {names[0]!r}. Mend it, or name one as the column: {listed(keys)}."
            )
        used = [keys[chosen]]
        for halves in _HALVES if len(names) > 1 else ():
            pair = [keys[at] for name in halves if (at := find_name(keys, [name])) is not None]
            if len(pair) == 2 and keys[chosen] in pair and all(isinstance(value[key], str) for key in pair):
                used = pair
        fields.update(used)
        value = value[used[0]] if len(used) == 1 else "\n\n".join(value[key] for key in used)
    if not isinstance(value, str) or not _is_text(value):
        raise InputError("is not text. Mend it, or name another field as the column.")
    return value


def _value_of(value: Any, names: list[str]) -> Any:
    at = find_name(list(value), names) if isinstance(value, dict) else None
    return None if at is None else list(value.values())[at]


def _is_text(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)
