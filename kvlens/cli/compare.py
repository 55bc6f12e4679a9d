"""`kvlens compare`"""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.panel import Panel

from kvlens import presets
from kvlens.cli import shared
from kvlens.errors import InputError, describe_invalid
from kvlens.runs import CompareRun, CompareSettings, Progress, Watch, save_run
from kvlens.textfiles import check_writable, read_text, write_atomically

DEFAULT_CACHES = ["quanto:2", "packed:2"]
INTERRUPTED = 130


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
    save: Annotated[
        Path | None, typer.Option(help="Save the run: as CSV if the name ends so, else as JSON.")
    ] = None,
    as_json: shared.AsJson = False,
) -> None:
    """Write from one prompt with the full-precision cache and with each given cache, and measure them."""
    if sum(source is not None for source in (prompt, prompt_file, preset)) != 1:
        raise InputError("Give exactly one of --prompt, --prompt-file and --preset.")
    if save is not None:
        check_writable(save)
    chosen = None if preset is None else presets.prompt(preset)
    try:
        settings = CompareSettings.model_validate(
            {
                "model": model,
                "prompt": chosen.text if chosen else read_text(prompt_file) if prompt_file else prompt,
                "caches": cache or ([] if quant_config else DEFAULT_CACHES),
                "raw": raw,
                "max_new_tokens": max_new_tokens,
                "ignore_eos": ignore_eos,
                "temperature": temperature,
                "seed": seed,
                "preset": chosen and chosen.name,
                "expected_answer": chosen and chosen.answer,
                "device": device,
                "engine": engine,
            }
        )
    except ValidationError as error:
        raise InputError(f"--{describe_invalid(error).replace('_', '-')}.") from error

    with shared.showing_progress() as watch:
        if quant_config is not None:
            settings = settings.model_copy(
                update={"caches": [*settings.caches, _gaudi_spec(quant_config, model)]}
            )
        run = _run(settings, watch)
    if as_json:
        shared.print_json(run.model_dump(mode="json"))
    else:
        _print(run)
    if save is not None:
        _save(run, save)
    if run.status == "stopped":
        raise typer.Exit(INTERRUPTED)


def _gaudi_spec(path: Path, model: str) -> str:
    from kvlens.engines.hub import load_config
    from kvlens.experiments.gaudi import load_quant_config
    from kvlens.geometry import Geometry

    config, geometry = load_quant_config(path), Geometry.from_config(load_config(model))
    spec = config.to_spec(geometry)
    for note in config.notes(geometry):
        shared.say(note)
    return str(spec)


def _run(settings: CompareSettings, watch: Watch) -> CompareRun:
    """Ctrl+C keeps what was measured."""
    from kvlens.engines import EngineStore
    from kvlens.experiments.compare import compare

    run = None
    try:
        for run in compare(settings, EngineStore(), watch):
            watch(
                Progress("Writing", max(len(lane.token_ids) for lane in run.lanes) / settings.max_new_tokens)
            )
    except KeyboardInterrupt:
        if run is None:
            raise
    assert run is not None
    return run.stopped()


def _print(run: CompareRun) -> None:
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
    console.print(
        "A different text is not always a worse one: KL and agreement are measured on the reference's text."
    )


def _save(run: CompareRun, path: Path) -> None:
    from kvlens.report.tables import to_csv

    if path.suffix.lower() == ".csv":
        write_atomically(path, to_csv(run))
    else:
        save_run(run, path)
    shared.say(f"Saved {path}")
