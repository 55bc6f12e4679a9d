"""`kvlens plan`"""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from kvlens import terminal
from kvlens.plan import report
from kvlens.runs.plan import DEFAULT_CACHES, DEFAULT_MODEL, Plan, PlanSettings


def plan(
    model: Annotated[
        str,
        typer.Option(help="A Hub id, a folder, a config.json file, or a shipped geometry such as Llama-70B."),
    ] = DEFAULT_MODEL,
    cache: terminal.Caches = None,
    tokens: Annotated[int, typer.Option(help="The context length.")] = 4096,
    batch: Annotated[int, typer.Option(help="Sequences held at once.")] = 1,
    dtype: Annotated[str, typer.Option(help="The compute dtype: bfloat16, float16 or float32.")] = "bfloat16",
    memory: Annotated[str, typer.Option(help="Of one device: 24 (GiB), 24GB or 24GiB.")] = "24GiB",
    devices: Annotated[int, typer.Option(help="How many such devices.")] = 1,
    reserve: Annotated[str, typer.Option(help="Kept free on each device: a size or a percentage.")] = "10%",
    weight_bits: Annotated[
        int | None, typer.Option(help="32, 16, 8 or 4.", show_default="the dtype's width")
    ] = None,
    as_json: terminal.AsJson = False,
) -> None:
    """Will it fit? Weights and cache against a device's memory, from the model's config.json alone."""
    settings = PlanSettings.typed(
        memory,
        reserve,
        caches=cache or list(DEFAULT_CACHES),
        tokens=tokens,
        batch=batch,
        dtype=dtype,
        devices=devices,
        weight_bits=weight_bits,
    )
    with redirect_stdout(sys.stderr):
        from kvlens.libraries import set_aside_broken_hqq

        set_aside_broken_hqq()
        from kvlens.plan.arithmetic import plan as make_plan
        from kvlens.plan.model import find_model

        made = make_plan(find_model(model), settings, leave_out_refused=not cache)
    if as_json:
        document: dict[str, Any] = made.model_dump(mode="json") | {
            "formula": report.room_formula(made),
            "notes": report.notes(made),
        }
        for entry, result in zip(document["results"], made.results, strict=True):
            entry["formula"] = report.cache_formula(made, result)
        terminal.print_json(document)
    else:
        _print(made)
    for problem in report.problems(made):
        terminal.say(f"Warning: {problem}")


def _print(made: Plan) -> None:
    heading = [f"{made.model}: {report.model_line(made)}", report.weights_line(made), report.room_line(made)]
    print(terminal.plain("\n".join([*heading, report.workload_line(made)])))
    headers, rows = report.table(made)
    if len(rows) < len(headers) - 2:  # eight columns do not fit in a narrow terminal
        headers, *rows = map(list, zip(headers, *rows, strict=True))
    terminal.print_table(headers, rows)
    lines = report.room_formula(made)
    for result in made.results:
        lines += [f"{result.cache}:", *(f"  {line}" for line in report.cache_formula(made, result))]
    print(terminal.plain("\n".join([*lines, "", *report.notes(made)])))
