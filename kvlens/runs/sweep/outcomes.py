"""One cache's outcomes over a sweep's conversations, and whether they rule it out."""

from math import comb
from typing import Self

from pydantic import Field, model_validator

from kvlens.runs.base import Record
from kvlens.runs.outcomes import Check, Outcome

WORST_CASES = 3  # kept for each cache
TOLERATED = 0.02  # a share of broken calls: a cache is ruled out once its share is surely larger
# The reference passes these by definition, so a cache can only lose them.
_AGAINST_THE_REFERENCE = ("parses", "same_function", "same_arguments")


class Rate(Record):
    cases: int = Field(ge=1, le=10_000)  # that the check applies to
    passed: int = Field(ge=0)
    interval: tuple[float, float]  # 95%, Wilson's, of the share passed
    lost: int = Field(ge=0)  # the reference passed, and this cache did not
    gained: int = Field(ge=0)  # the other way round

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if max(self.passed, self.lost + self.gained) > self.cases:
            raise ValueError("it counts more than its cases")
        return self


class Case(Record):
    """A reply that the cache broke."""

    number: int  # of the conversation in its file
    outcome: Outcome
    reply: str
    reference_reply: str


class Outcomes(Record):
    rates: dict[Check, Rate]
    broken: int = Field(ge=0)  # replies with any fault
    worst: list[Case] = Field(default=[], max_length=WORST_CASES)

    @property
    def clear_breaks(self) -> list[Check]:
        return [check for check, rate in self.rates.items() if rate.lost > 1 and _is_clear(check, rate)]


def _is_clear(check: Check, rate: Rate) -> bool:
    if check in _AGAINST_THE_REFERENCE:
        return rate.interval[1] < 1 - TOLERATED
    # A sign test, at 5%: a harmless cache is as likely to gain a case as to lose one.
    differing = rate.lost + rate.gained
    return 20 * sum(comb(differing, gained) for gained in range(rate.gained + 1)) < 2**differing
