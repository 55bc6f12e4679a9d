"""`kvlens sweep`"""

import re
from pathlib import Path
from typing import Annotated

import typer

from kvlens import terminal
from kvlens.errors import InputError
from kvlens.experiments.sweep import sweep
from kvlens.folders import cache_folder
from kvlens.inputs.promptsets import read_prompt_set
from kvlens.runs.sweep import KL_LIMIT, PROMPT_TOKENS, SCORED_TOKENS, USUAL_PROMPTS, SweepSettings


def command(
    model: terminal.Model = terminal.DEFAULT_MODEL,
    cache: terminal.Caches = None,
    key_bits: Annotated[
        str, typer.Option(help="Widths such as 8,4,2. Each is paired with each of --value-bits.")
    ] = "",
    value_bits: Annotated[str, typer.Option(help="The same for values.")] = "",
    prompts: Annotated[
        Path | None, typer.Option(help="A TXT, CSV or JSON Lines file.", show_default="the shipped passages")
    ] = None,
    column: Annotated[str | None, typer.Option(help="The file's column or field that holds them.")] = None,
    split: Annotated[
        str, typer.Option(help="What parts a TXT's prompts: auto, lines or paragraphs.")
    ] = "auto",
    count: Annotated[
        int | None,
        typer.Option(help="Prompts to score.", show_default=f"all of a file's, else {USUAL_PROMPTS}"),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(help="Prefilled from each prompt.")] = PROMPT_TOKENS,
    scored_tokens: Annotated[int, typer.Option(help="Scored after those.")] = SCORED_TOKENS,
    kl_limit: Annotated[
        float, typer.Option(help="The most mean KL that a recommended cache has.")
    ] = KL_LIMIT,
    speed: Annotated[bool, typer.Option(help="Time each cache's decoding too.")] = True,
    seed: Annotated[int, typer.Option(help="Of the bootstrap.")] = 0,
    cells: Annotated[
        Path | None,
        typer.Option(help="Where finished cells are kept.", show_default="KV Lens's cache folder"),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Measure again what was finished before.")] = False,
    scheduler: Annotated[str | None, typer.Option(help="Run on the Dask cluster at this address.")] = None,
    device: terminal.Device = "auto",
    engine: terminal.EngineChoice = "auto",
    save: terminal.Save = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Measure every cache, or the given ones, over a set of prompts, and recommend one.

    A sweep that was cut short resumes when the same command is run again.
    """
    if prompts is None and (column is not None or split != "auto"):
        raise InputError("--column and --split say how to read a file. Give one with --prompts.")
    settings = terminal.checked_settings(
        SweepSettings,
        model=model,
        caches=cache or [],
        key_bits=_widths("--key-bits", key_bits),
        value_bits=_widths("--value-bits", value_bits),
        prompts=None if prompts is None else read_prompt_set(prompts, column, split),
        source="" if prompts is None else prompts.name.encode(errors="replace").decode(),
        count=count,
        prompt_tokens=prompt_tokens,
        scored_tokens=scored_tokens,
        kl_limit=kl_limit,
        speed=speed,
        seed=seed,
        cells=str(cells or cache_folder() / "sweeps"),
        fresh=fresh,
        scheduler=scheduler,
        device=device,
        engine=engine,
    )
    terminal.run_experiment(sweep, settings, save, as_json)


def _widths(flag: str, text: str) -> list[int]:
    words = re.findall(r"[^\s,+]+", text)
    if not all(re.fullmatch(r"\d{1,3}", word, re.ASCII) for word in words):
        raise InputError(f"Cannot read {flag} {text!r}. Write widths with commas between, such as 8,4,2.")
    return list(dict.fromkeys(map(int, words)))
