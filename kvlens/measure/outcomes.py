"""Whether a cache's reply still does what the reference's does."""

from collections.abc import Sequence
from typing import NamedTuple

from kvlens.measure.answers import contains_answer
from kvlens.measure.calls import Calls, json_calls, json_in, names_of, other_calls
from kvlens.runs.outcomes import Check, Outcome

LOOP_COPIES, LOOP_TOKENS = 3, 32  # a loop is at least this many copies of something, and this long
PATIENCE = 2  # a reply never finishes if it is unfinished at this many times the reference's length

Checks = dict[Check, bool]


class Reply(NamedTuple):
    text: str
    token_ids: Sequence[int]
    ended: bool  # by itself, and not at a limit


def judge(
    reply: Reply, reference: Reply, answer: str | None = None, logged: str = "", tools: Sequence[str] = ()
) -> Outcome:
    """Nothing that the reference also gets wrong is held against the reply. `logged` is the reply in the
    user's file, which shows where the reference's call is the wrong one. `tools` are the names on offer."""
    passed, theirs = (_checks(each, reference, answer, logged, tools) for each in (reply, reference))
    lost = [check for check in passed if theirs[check] and not passed[check]]
    if "finishes" in lost and _was_cut(reply, reference):
        lost.remove("finishes")
    gained = [check for check in passed if passed[check] and not theirs[check]]
    return Outcome(passed=passed | {"same_reply": reply.text == reference.text}, lost=lost, gained=gained)


def _checks(reply: Reply, reference: Reply, answer: str | None, logged: str, tools: Sequence[str]) -> Checks:
    checks: Checks = {}
    ours, theirs = json_in(reply.text), json_in(reference.text)
    is_whole = ours is not None or not _was_cut(reply, reference)
    if theirs and theirs.calls:
        if is_whole:
            calls, wanted = json_calls(reply.text), json_calls(logged)
            checks = {"parses": bool(calls), **_same_calls(calls, theirs.calls, wanted)}
    elif reference.ended and (called := other_calls(reference.text, tools)):
        if not _was_cut(reply, reference):
            checks = _same_calls(other_calls(reply.text, tools), called, other_calls(logged, tools))
    elif theirs and theirs.is_bare and is_whole:
        checks = {"parses": ours is not None and ours.is_bare, "same_arguments": ours == theirs}
    if answer is not None:
        checks["answer"] = contains_answer(reply.text, answer)
    return checks | {"no_loop": not loops(reply.token_ids), "finishes": reply.ended}


def _same_calls(calls: Calls, theirs: Calls, wanted: Calls) -> Checks:
    if wanted and (names_of(theirs) != names_of(wanted) or theirs != wanted == calls):
        return {}
    return {"same_function": names_of(calls) == names_of(theirs), "same_arguments": calls == theirs}


def _was_cut(reply: Reply, reference: Reply) -> bool:
    """By a limit, before it was much longer than the reference's. It might yet have come right."""
    return not reply.ended and len(reply.token_ids) < PATIENCE * len(reference.token_ids)


def loops(token_ids: Sequence[int]) -> bool:
    for period in range(1, len(token_ids) // LOOP_COPIES + 1):
        repeated = 0
        for earlier, token in zip(token_ids, token_ids[period:], strict=False):
            repeated = repeated + 1 if token == earlier else 0
            if period + repeated >= max(LOOP_COPIES * period, LOOP_TOKENS):
                return True
    return False
