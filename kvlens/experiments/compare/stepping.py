"""One token for every lane and twin. Those that are not on the clock share one pass over the weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers.cache_utils import Cache

from kvlens.engines import Engine
from kvlens.experiments.compare.lane import LiveLane
from kvlens.measure.divergence import log_probabilities


@dataclass
class Stepped:
    """A lane's next log-probabilities."""

    own: Tensor | None = None  # none once it has finished
    twin: Tensor | None = None  # given the reference's text; none once the reference has finished
    read_codes: bool = False  # whether the twin held any quantized token


def step_all(lanes: Sequence[LiveLane], times_every_step: bool, is_last: bool) -> dict[LiveLane, Stepped]:
    """The reference comes first. A lane that fails is left out of the result."""
    reference, stepped = lanes[0], {lane: Stepped() for lane in lanes if lane.error is None}
    logits: dict[tuple[LiveLane, bool], Tensor | Exception] = {}  # by lane, and whether it is the twin's
    waiting: dict[Engine, dict[tuple[LiveLane, bool], tuple[int, Cache]]] = defaultdict(dict)
    peaks: dict[LiveLane, int | None] = {}
    is_scored = not reference.finished
    for lane in stepped:
        with lane.containing_faults():
            stepped[lane].read_codes = lane.twin_holds_codes()
            if lane.twin is not None and is_scored:
                waiting[lane.engine][lane, True] = reference.transcript.token_ids[-1], lane.twin.quick()
            if lane.cache is not None and not lane.finished:
                peaks[lane] = lane.peak_if_due(is_last)
                if times_every_step or not lane.engine.shares_passes() or lane.is_due_for_timing():
                    logits[lane, False] = lane.step_alone()
                else:
                    waiting[lane.engine][lane, False] = lane.transcript.token_ids[-1], lane.cache.quick()
    for engine, rows in waiting.items():
        tokens, caches = zip(*rows.values(), strict=True)
        logits |= zip(rows, engine.step_together(tokens, caches), strict=True)
    for (lane, is_twin), outcome in logits.items():
        if lane.error is None:
            with lane.containing_faults():
                if isinstance(outcome, Exception):
                    raise outcome
                if is_twin:
                    stepped[lane].twin = log_probabilities(outcome)
                else:
                    stepped[lane].own = log_probabilities(outcome)
                    lane.record_step(peaks[lane])
                    if lane.twin is None and is_scored:
                        stepped[lane].twin = stepped[lane].own
    return {lane: step for lane, step in stepped.items() if lane.error is None}
