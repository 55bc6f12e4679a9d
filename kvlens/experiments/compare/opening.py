"""One conversation of a user's file, to be compared on."""

import re

from pydantic import ValidationError

from kvlens.errors import InputError
from kvlens.inputs.conversation import Conversation
from kvlens.inputs.promptsets import as_conversation, parse_prompts
from kvlens.runs.sweep import SweepRun

_SAVED_SWEEP = re.compile(r'\s*\{\s*"schema":\s*\d+,\s*"kind":\s*"sweep"')


def read_conversation(
    text: str,
    name: str,
    number: int | None = None,
    prompt: str | None = None,
    most_entries: int | None = None,
) -> tuple[Conversation, list[str]]:
    """That of this number, or the first, with any `prompt` as its next message; and what was left out."""
    by_number, notes = (
        _worst_cases(text, name) if _SAVED_SWEEP.match(text) else _file(text, name, most_entries)
    )
    chosen = min(by_number) if number is None else number
    if chosen not in by_number:
        held = (
            ", ".join(map(str, by_number)) if max(by_number) > len(by_number) else f"1 to {len(by_number):,}"
        )
        raise InputError(f"{name} has no conversation {chosen}. It has {held}.")
    if number is None and len(by_number) > 1:
        notes.append(f"{name} holds {len(by_number):,} conversations, and only the first is used.")
    conversation = by_number[chosen]
    if prompt is not None:
        if conversation.follow_ups:
            return conversation.model_copy(
                update={"follow_ups": [*conversation.follow_ups, prompt], "answer": None}
            ), notes
        return conversation.then("user", prompt).model_copy(update={"answer": None}), notes
    if conversation.before_reply()[1]:
        notes.append("The conversation's last reply is left out: the lanes write their own.")
    return conversation, notes


def _file(text: str, name: str, most_entries: int | None) -> tuple[dict[int, Conversation], list[str]]:
    found = parse_prompts(text, name, as_chats=True, most_entries=most_entries)
    return dict(enumerate(map(as_conversation, found.prompts), 1)), found.notes


def _worst_cases(text: str, name: str) -> tuple[dict[int, Conversation], list[str]]:
    try:
        conversations = SweepRun.model_validate_json(text).conversations
    except ValidationError as error:
        raise InputError(f"{name} is a damaged sweep. Give the file of its prompts.") from error
    if not conversations:
        raise InputError(f"{name} is a sweep without worst cases. Give the file of its prompts.")
    return conversations, []
