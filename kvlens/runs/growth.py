"""The saved form of caches that grow with the batch, beside weights that do not."""

from typing import Annotated, Literal

from pydantic import Field

from kvlens.runs.base import Record, Run

Positive = Annotated[int, Field(ge=1, lt=2**63)]


class GrowthSettings(Record):
    model: str
    prompt: str
    caches: list[str] = Field(min_length=1)
    batches: list[Positive] = Field(min_length=1)
    raw: bool = False
    device: str = "auto"
    engine: str = "auto"


class GrowthPoint(Record):
    batch: Positive
    cache_bytes: Positive  # after one step of the whole batch


class GrowthLane(Record):
    cache: str
    points: list[GrowthPoint] = []  # the smallest batch first


class GrowthRun(Run):
    kind: Literal["growth"] = "growth"
    settings: GrowthSettings
    cached_tokens: Positive  # of each conversation
    lanes: list[GrowthLane]
