"""Verify: is each cache right on this model?"""

from collections.abc import Generator

from kvlens.runs import Watch, ignore
from kvlens.runs.verify import VerifyRun, VerifySettings


def verify(settings: VerifySettings, watch: Watch = ignore) -> Generator[VerifyRun, None, None]:
    from kvlens.experiments.verify import experiment

    return experiment.verify(settings, watch)
