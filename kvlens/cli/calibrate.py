"""`kvlens calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from kvlens.cli import shared
from kvlens.errors import InputError
from kvlens.textfiles import check_writable, read_text


def calibrate(
    model: shared.Model = shared.DEFAULT_MODEL,
    out: Annotated[
        Path | None, typer.Option(help="Where to save the scales.", show_default="scales.json")
    ] = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt. Repeat it for more.")] = None,
    prompt_file: Annotated[
        list[Path] | None, typer.Option(help="A file of one prompt. Repeat it for more.")
    ] = None,
    raw: shared.Raw = False,
    quant_config: Annotated[
        Path | None, typer.Option(help="A Gaudi MEASURE file, which says where to save.")
    ] = None,
    device: shared.Device = "auto",
    as_json: shared.AsJson = False,
) -> None:
    """Measure the largest keys and values for fp8,scales=FILE, on your prompts or the shipped ones."""
    if out is not None and quant_config is not None:
        raise InputError("The Gaudi file's dump_stats_path already says where to save. Leave --out out.")
    prompts = [*(prompt or []), *map(read_text, prompt_file or [])]

    with shared.showing_progress() as watch:
        from kvlens.caches import quote_path
        from kvlens.engines import load_engine
        from kvlens.experiments.calibrate import calibrate as measure
        from kvlens.experiments.gaudi import load_quant_config

        config = None if quant_config is None else load_quant_config(quant_config)
        path = config.scales_path if config else out or Path("scales.json")
        check_writable(path)
        engine = load_engine(
            model, device, "transformers", watch
        )  # nothing is decoded, so nothing to compile
        calibration = measure(engine, model, prompts or None, raw, watch)
        calibration.save(path)
    for note in config.notes(engine.geometry) if config else []:
        shared.say(note)
    spec = f"fp8,scales={quote_path(path)}"
    if as_json:
        shared.print_json({"schema": 1, "file": str(path), "cache": spec, "tokens": calibration.tokens})
    else:
        print(
            shared.plain(
                f"Measured {calibration.tokens:,} tokens and saved {path}. Use the cache spec {spec}"
            )
        )
