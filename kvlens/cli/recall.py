"""`kvlens recall`"""

from collections.abc import Iterator
from typing import Annotated

import typer

from kvlens.cli import shared
from kvlens.runs import Watch
from kvlens.runs.recall import DEFAULT_CACHES, DEFAULT_DEPTHS, DEFAULT_TEXTS, RecallRun, RecallSettings


def recall(
    model: shared.Model = shared.DEFAULT_MODEL,
    cache: shared.Caches = None,
    lengths: Annotated[
        str | None,
        typer.Option(help="Tokens in a text.", show_default="512,1024,2048, as far as the model goes"),
    ] = None,
    depths: Annotated[str, typer.Option(help="Percent of the text before a fact.")] = ",".join(
        map(str, DEFAULT_DEPTHS)
    ),
    texts: Annotated[
        int, typer.Option(help="Texts of each length, and so facts in each cell.")
    ] = DEFAULT_TEXTS,
    seed: Annotated[int, typer.Option(help="Of the facts and the text around them.")] = 0,
    device: shared.Device = "auto",
    engine: shared.EngineName = "auto",
    save: shared.Save = None,
    as_json: shared.AsJson = False,
) -> None:
    """Hide facts in long texts, and count those that each cache loses and the reference finds."""
    settings = shared.checked_settings(
        RecallSettings,
        model=model,
        caches=cache or DEFAULT_CACHES,
        lengths=lengths,
        depths=depths,
        texts=texts,
        seed=seed,
        device=device,
        engine=engine,
    )
    shared.run_and_report(lambda watch: _run(settings, watch), save, as_json)


def _run(settings: RecallSettings, watch: Watch) -> Iterator[RecallRun]:
    from kvlens.engines import EngineStore
    from kvlens.experiments.recall import recall

    return recall(settings, EngineStore(), watch)
