"""The result of `kvlens verify`."""

from typing import Literal

from pydantic import computed_field

from kvlens.runs.base import ModelSettings, Record, Run


class VerifySettings(ModelSettings):
    caches: tuple[str, ...] = ()  # none: a small set of the backends that work here
    random_weights: bool = False
    engine: Literal["transformers"] = "transformers"  # the checks listen to the forward pass


class Check(Record):
    cache: str  # empty for a check of the model itself
    name: str
    result: Literal["pass", "warn", "fail", "skipped"]
    detail: str  # the measurement in words, or why there is none
    figure: float | None = None


class VerifyRun(Run):
    kind: Literal["verify"] = "verify"
    settings: VerifySettings
    notes: tuple[str, ...] = ()
    reproducer: str
    unmodified_transformers: tuple[Check, ...] = ()
    with_kvlens: tuple[Check, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Only our own part counts, and only once it is complete."""
        return self.status == "done" and all(check.result != "fail" for check in self.with_kvlens)
