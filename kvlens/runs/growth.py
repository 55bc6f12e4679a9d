"""The saved form of caches that grow with the batch, beside weights that do not."""

from typing import Annotated, Literal

from pydantic import Field

from kvlens.runs.base import MOST_LANES, ModelSettings, Record, Run

MOST_BATCHES = 256
AtLeastOne = Annotated[int, Field(ge=1, lt=2**63)]


class GrowthSettings(ModelSettings):
    prompt: str
    caches: list[str] = Field(min_length=1, max_length=MOST_LANES)
    batches: list[AtLeastOne] = Field(min_length=1, max_length=MOST_BATCHES)
    raw: bool = False


class GrowthPoint(Record):
    batch: AtLeastOne
    cache_bytes: AtLeastOne  # after one step of the whole batch


class GrowthLane(Record):
    cache: str
    long_text_bits_per_value: float | None = None  # projected, at the run's `long_text_tokens`
    points: list[GrowthPoint] = Field(default=[], max_length=MOST_BATCHES)  # the smallest batch first


class GrowthRun(Run):
    kind: Literal["growth"] = "growth"
    settings: GrowthSettings
    cached_tokens: AtLeastOne  # of each conversation
    long_text_tokens: int | None = None
    lanes: list[GrowthLane] = Field(max_length=MOST_LANES)
