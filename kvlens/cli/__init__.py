"""The command line. Commands import torch only when they run, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

import kvlens
from kvlens.cli import (
    bench,
    calibrate,
    compare,
    doctor,
    export_onnx,
    plan,
    prefetch,
    recall,
    report,
    serve,
    sweep,
    tune,
    verify,
)
from kvlens.cli.shared import say
from kvlens.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("app")(serve.serve)
app.command()(compare.compare)
app.command()(bench.bench)
app.command()(sweep.sweep)
app.command()(recall.recall)
app.command()(tune.tune)
app.command()(report.report)
app.command()(calibrate.calibrate)
app.command()(plan.plan)
app.command()(doctor.doctor)
app.command()(verify.verify)
app.command()(prefetch.prefetch)
app.command()(export_onnx.export_onnx)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """See what quantizing a language model's KV cache costs, and what it saves."""
    if version:
        print(f"kvlens {kvlens.__version__}")
        raise typer.Exit


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a Windows code page lacks much of what a model can write
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kvlens")
    except InputError as error:
        say(f"Error: {error}")
        sys.exit(2)
