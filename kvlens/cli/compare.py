"""`kvlens compare`"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.panel import Panel

from kvlens import presets
from kvlens.cli import shared
from kvlens.errors import InputError
from kvlens.runs import CompareRun, CompareSettings, Progress, Watch
from kvlens.textfiles import read_text

DEFAULT_CACHES = ["quanto:2", "packed:2"]


def compare(
    model: shared.Model = shared.DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option(help="The prompt itself.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A text file that holds the prompt.")] = None,
    preset: Annotated[
        str | None, typer.Option(help=", ".join(item.name for item in presets.prompts()))
    ] = None,
    raw: shared.Raw = False,
    cache: shared.Caches = None,
    quant_config: Annotated[
        Path | None, typer.Option(help="A Gaudi QUANTIZE file; adds an fp8 lane.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most that each lane writes.")] = 64,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Write on past the end-of-text token.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="Of the random numbers that all lanes share.")] = 0,
    device: shared.Device = "auto",
    engine: shared.EngineName = "auto",
    save: shared.Save = None,
    as_json: shared.AsJson = False,
) -> None:
    """Write from one prompt with the full-precision cache and with each given cache, and measure them."""
    if sum(source is not None for source in (prompt, prompt_file, preset)) != 1:
        raise InputError("Give exactly one of --prompt, --prompt-file and --preset.")
    chosen = None if preset is None else presets.prompt(preset)
    settings = shared.checked_settings(
        CompareSettings,
        model=model,
        prompt=chosen.text if chosen else read_text(prompt_file) if prompt_file else prompt,
        caches=cache or ([] if quant_config else DEFAULT_CACHES),
        raw=raw,
        max_new_tokens=max_new_tokens,
        ignore_eos=ignore_eos,
        temperature=temperature,
        seed=seed,
        preset=chosen and chosen.name,
        expected_answer=chosen and chosen.answer,
        device=device,
        engine=engine,
    )
    shared.run_and_report(lambda watch: _run(settings, quant_config, watch), save, as_json, _print)


def _gaudi_spec(path: Path, model: str) -> str:
    from kvlens.engines.hub import load_config
    from kvlens.experiments.gaudi import load_quant_config
    from kvlens.geometry import Geometry

    config, geometry = load_quant_config(path), Geometry.from_config(load_config(model))
    spec = config.to_spec(geometry)
    for note in config.notes(geometry):
        shared.say(note)
    return str(spec)


def _run(settings: CompareSettings, quant_config: Path | None, watch: Watch) -> Iterator[CompareRun]:
    from kvlens.engines import EngineStore
    from kvlens.experiments.compare import compare

    if quant_config is not None:
        caches = [*settings.caches, _gaudi_spec(quant_config, settings.model)]
        settings = settings.model_copy(update={"caches": caches})
    for run in compare(settings, EngineStore(), watch):
        yield run
        watch(Progress("Writing", max(len(lane.token_ids) for lane in run.lanes) / settings.max_new_tokens))


def _print(run: CompareRun) -> None:
    from kvlens.report.compare import CAVEAT
    from kvlens.report.tables import stats_table
    from kvlens.report.verdicts import verdict

    console, environment = Console(), run.environment
    console.print(
        shared.plain(
            f"{run.settings.model}, {run.prompt_tokens:,} prompt tokens, {environment.engine} engine on "
            f"{environment.hardware} ({environment.threads} threads). {environment.engine_note}"
        )
    )
    for lane in run.lanes:
        body = shared.plain(lane.text + "\n\n")
        body.append(shared.plain("\n".join([verdict(run, lane), *lane.notes])))
        body.stylize("bold", len(shared.plain(lane.text)))
        console.print(Panel(body, title=shared.plain(lane.cache), title_align="left"))
    shared.print_table(*stats_table(run))
    console.print(CAVEAT)
