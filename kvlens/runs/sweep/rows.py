"""One cache's figures in a sweep, and what follows from all of them: the front and the recommendation."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from kvlens.runs.base import Nats, Record
from kvlens.runs.sweep.outcomes import Outcomes

Runtime = Literal["transformers", "llama.cpp", "vLLM"]
Share = Annotated[float, Field(ge=0, le=1)]
REFERENCE, SIXTEEN_BITS = "full", "half"
# What each runtime does when it is told nothing.
_UNQUANTIZED: dict[Runtime, tuple[str, str]] = {
    "transformers": (REFERENCE, 'cache_implementation="dynamic"'),
    "llama.cpp": (SIXTEEN_BITS, "-ctk f16 -ctv f16"),
    "vLLM": (SIXTEEN_BITS, "--kv-cache-dtype auto"),
}


class Estimate(Record):
    value: float
    interval: tuple[float, float] | None = None  # 95%, bootstrapped over prompts; None from one prompt


class Span(Record):
    """Some positions in a reply, from 1."""

    first: int
    last: int
    tokens: int  # scored there, over all replies
    kl: Nats  # their mean


class Figures(Record):
    prompts: int = Field(ge=1)  # that these figures cover
    cache_bytes: int = Field(ge=0)  # after a prompt's last scored token
    bits_per_value: float = Field(ge=0.01, le=1e12)
    kl_mean: Estimate
    kl_median: Nats
    kl_p99: Nats
    kl_max: Nats
    perplexity: float
    perplexity_ratio: Estimate  # to the reference's
    probability_change: Estimate  # of the true next token
    probability_change_rms: Share
    top1_agreement: Estimate
    share_reading_codes: Share  # of the scored tokens: the cache held a quantized token by then
    kl_by_prompt: list[Nats | None] = []
    tokens: int | None = None  # scored, over all of those prompts
    kl_by_position: list[Span] = Field(default=[], max_length=16)


class Speed(Record):
    machine: str  # a digest that tells one machine and its set-up from another
    hardware: str
    decode_tokens_per_s: float = Field(gt=0)  # with each flush spread over the steps between two
    step_seconds: float | None = None  # of a step that does not flush
    flush_seconds: float | None = None
    steps_between_flushes: int | None = None
    flush_left_out: bool = False  # it was too far off to be reached


class Row(Record):
    cache: str  # the canonical spec
    backend: str
    key_bits: int
    value_bits: int
    runtime: Runtime | None = None  # where it can be had without KV Lens
    flags: str = ""  # what selects it there
    notes: list[str] = []
    error: str | None = None
    figures: Figures | None = None
    outcomes: Outcomes | None = None
    speed: Speed | None = None

    @property
    def breaks_outcomes(self) -> bool:
        return bool(self.outcomes and self.outcomes.clear_breaks)

    @property
    def quantizes(self) -> bool:
        return min(self.key_bits, self.value_bits) < 16

    @property
    def is_flattered(self) -> bool:
        """It never got to quantize anything, so its KL says nothing about its rounding."""
        return self.quantizes and self.figures is not None and self.figures.share_reading_codes == 0

    @property
    def cost(self) -> tuple[float, float]:
        """Bits and KL. Sizes that print alike count as equal, so that a few bytes decide nothing."""
        assert self.figures is not None
        return round(self.figures.bits_per_value, 2), self.figures.kl_mean.value


class Recommendation(Record):
    runtime: Runtime | Literal["overall"]
    cache: str
    flags: str  # empty for what only KV Lens has
    verdict: Literal["within the limit", "none within the limit", "none measured"]
    closest: str | None = None  # the quantized cache that came nearest, if none is within the limit


def _comparable(rows: Sequence[Row]) -> list[Row]:
    """The smallest first."""
    return sorted((row for row in rows if row.figures and not row.is_flattered), key=lambda row: row.cost)


def pareto_front(rows: Sequence[Row]) -> list[Row]:
    """The caches that no other beats on both size and KL, the smallest first."""
    front: list[Row] = []
    for row in _comparable(rows):
        if row.cache != REFERENCE and (not front or row.cost[1] < front[-1].cost[1]):
            front.append(row)
    return front


def recommend(rows: Sequence[Row], kl_limit: float) -> list[Recommendation]:
    """The smallest quantized cache whose mean KL is within the limit and that breaks no outcome, or else
    an unquantized one."""
    quantized = [row for row in _comparable(rows) if row.quantizes]
    half_fails = any(
        row.cache == SIXTEEN_BITS
        and (row.error or row.breaks_outcomes or (row.figures and row.cost[1] > kl_limit))
        for row in rows
    )
    overall = _choose("overall", quantized, kl_limit, REFERENCE if half_fails else SIXTEEN_BITS, "")
    return [overall] + [
        _choose(runtime, [row for row in quantized if row.runtime == runtime], kl_limit, *default)
        for runtime, default in _UNQUANTIZED.items()
    ]


def _choose(
    runtime: Runtime | Literal["overall"], rows: list[Row], kl_limit: float, default: str, flags: str
) -> Recommendation:
    if best := next((row for row in rows if row.cost[1] <= kl_limit and not row.breaks_outcomes), None):
        return Recommendation(runtime=runtime, cache=best.cache, flags=best.flags, verdict="within the limit")
    closest = min(rows, key=lambda row: row.cost[1]).cache if rows else None
    return Recommendation(
        runtime=runtime,
        cache=default,
        flags=flags,
        verdict="none within the limit" if rows else "none measured",
        closest=closest,
    )
