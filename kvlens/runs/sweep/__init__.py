"""The saved form of a sweep."""

from typing import Literal, Self

from pydantic import Field, computed_field, model_validator

from kvlens.runs.base import ModelSettings, Run
from kvlens.runs.sweep.rows import Recommendation, Row, pareto_front, recommend

USUAL_PROMPTS, MOST_PROMPTS = 8, 10_000
PROMPT_TOKENS, SCORED_TOKENS = 512, 160
KL_LIMIT = 0.01
MOST_CACHES = 256


class SweepSettings(ModelSettings):
    caches: list[str] = Field(default=[], max_length=MOST_CACHES)  # with no bits below, empty means all
    key_bits: list[int] = Field(default=[], max_length=8)  # each is paired with each of `value_bits`
    value_bits: list[int] = Field(default=[], max_length=8)
    prompts: list[str] | None = None  # None for the shipped passages. A run does not keep them.
    source: str = ""  # the name of the prompts' file
    count: int | None = Field(default=None, ge=1, le=MOST_PROMPTS)  # None: all of a file's, or the usual
    prompt_tokens: int = Field(default=PROMPT_TOKENS, ge=1, le=2**24)
    scored_tokens: int = Field(default=SCORED_TOKENS, ge=1, le=2**24)
    kl_limit: float = Field(default=KL_LIMIT, gt=0)  # nats, for the recommendation
    speed: bool = True
    seed: int = Field(default=0, ge=0, lt=2**63)  # of the bootstrap
    cells: str | None = None  # the folder that keeps finished cells; None keeps nothing on disk
    fresh: bool = False  # measure again what that folder holds
    scheduler: str | None = None  # a Dask scheduler's address


class SweepRun(Run):
    kind: Literal["sweep"] = "sweep"
    settings: SweepSettings
    prompt_tokens: int  # as measured: fewer than were asked for if the text was too short
    scored_tokens: int
    prompts: list[str] = Field(min_length=1)  # how each begins
    notes: list[str] = []
    cells_measured: int = 0  # a cell is one cache on one prompt
    cells_resumed: int = 0  # read from an earlier run
    speeds_resumed: int = 0
    rows: list[Row] = Field(min_length=1, max_length=2 * MOST_CACHES)  # the reference first

    @computed_field  # type: ignore[prop-decorator]
    @property
    def pareto_front(self) -> list[str]:
        return [row.cache for row in pareto_front(self.rows)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def recommendations(self) -> list[Recommendation]:
        return recommend(self.rows, self.settings.kl_limit)

    def with_limit(self, kl_limit: float) -> Self:
        settings = SweepSettings.model_validate({**dict(self.settings), "kl_limit": kl_limit})
        return self.model_copy(update={"settings": settings})

    @model_validator(mode="after")
    def _speeds_share_a_machine(self) -> Self:
        if len({(row.speed.machine, row.speed.hardware) for row in self.rows if row.speed}) > 1:
            raise ValueError("its speeds come from more than one machine")
        return self
