"""`kvlens verify`"""

from typing import Annotated

import typer

from kvlens.cli import shared


def verify(
    model: shared.Model = shared.DEFAULT_MODEL,
    cache: shared.Caches = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Use a shrunken model built from the config alone.")
    ] = False,
    device: shared.Device = "auto",
    as_json: shared.AsJson = False,
) -> None:
    """Check that caches are right on a model, and print a Markdown report. Exits 1 if a check fails."""
    with shared.showing_progress() as watch:
        from kvlens.experiments.verify import verify as check
        from kvlens.report.verify import to_markdown
        from kvlens.runs.verify import VerifySettings

        settings = VerifySettings(
            model=model, caches=tuple(cache or ()), device=device, random_weights=random_weights
        )
        *_, run = check(settings, watch)
    if as_json:
        shared.print_json(run.model_dump(mode="json"))
    else:
        print(shared.plain(to_markdown(run)))
    raise typer.Exit(0 if run.passed else 1)
