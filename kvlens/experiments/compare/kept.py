"""The caches of talks that may go on. Without them a follow-up is the same, only slower."""

from collections import OrderedDict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from transformers.cache_utils import Cache

from kvlens.engines import ModelEngine
from kvlens.inputs.conversation import Conversation
from kvlens.runs import CompareRun, CompareSettings
from kvlens.units import MIB

MOST_TALKS, MOST_BYTES = 8, 512 * MIB


@dataclass(frozen=True)
class Talk:
    """Where a turn has left things."""

    run: CompareRun
    conversation: Conversation  # that the turn answered
    prompt_ids: list[int]  # the same, as the lanes read it
    caches: list[
        Cache | None
    ]  # of that and the reference's reply, less its last token; None if a lane failed

    @property
    def cache_bytes(self) -> int:
        """By the most that each held, since a twin may be longer than its lane."""
        longest = self.run.lanes[0].cached_tokens
        return sum(lane.cache_bytes * longest // max(1, lane.cached_tokens) for lane in self.run.lanes)


# They go when their model does.
_talks: WeakKeyDictionary[ModelEngine, OrderedDict[str, Talk]] = WeakKeyDictionary()


def keep(engine: ModelEngine, key: str, talk: Talk) -> None:
    """The oldest make room."""
    if talk.cache_bytes <= MOST_BYTES:
        talks = _talks.setdefault(engine, OrderedDict())
        talks[key] = talk
        while len(talks) > MOST_TALKS or sum(each.cache_bytes for each in talks.values()) > MOST_BYTES:
            talks.popitem(last=False)


def take(engine: ModelEngine, settings: CompareSettings) -> Talk | None:
    """The talk kept under the settings' key, if they only add turns to it."""
    talk = _talks.get(engine, OrderedDict()).pop(settings.talk or "", None)
    if talk is None:
        return None
    before, turns = talk.run.settings, len(talk.run.settings.follow_ups)
    may_differ = {"follow_ups", "preset", "expected_answer"}
    is_same = before.model_dump(exclude=may_differ) == settings.model_dump(exclude=may_differ)
    goes_on = len(settings.follow_ups) > turns and settings.follow_ups[:turns] == before.follow_ups
    return talk if is_same and goes_on else None
