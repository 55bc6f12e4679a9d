"""`kvlens verify`"""

from collections.abc import Iterator
from typing import Annotated

import typer

from kvlens.cli import shared
from kvlens.runs import Watch


def verify(
    model: shared.Model = shared.DEFAULT_MODEL,
    cache: shared.Caches = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Use a shrunken model built from the config alone.")
    ] = False,
    device: shared.Device = "auto",
    save: shared.Save = None,
    as_json: shared.AsJson = False,
) -> None:
    """Check that caches are right on a model, and print a Markdown report. Exits 1 if a check fails."""
    from kvlens.report.verify import to_markdown
    from kvlens.runs.verify import VerifyRun, VerifySettings

    settings = VerifySettings(
        model=model, caches=tuple(cache or ()), device=device, random_weights=random_weights
    )

    def check(watch: Watch) -> Iterator[VerifyRun]:
        from kvlens.experiments.verify import verify

        return verify(settings, watch)

    run = shared.run_and_report(check, save, as_json, lambda run: print(shared.plain(to_markdown(run))))
    raise typer.Exit(0 if run.passed else 1)
