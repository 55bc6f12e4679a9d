"""Options and output that the commands share."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text

from kvlens import presets
from kvlens.runs import Progress, Watch

DEFAULT_MODEL = presets.models()[0].id

Model = Annotated[str, typer.Option(help="A Hub id or a folder.")]
Caches = Annotated[list[str] | None, typer.Option(help="A cache spec such as packed:4. Repeat it for more.")]
Device = Annotated[str, typer.Option(help="auto (CUDA, else the CPU), cpu, cuda or mps.")]
EngineName = Annotated[str, typer.Option(help="auto (the compiled step where it fits) or transformers.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Raw = Annotated[bool, typer.Option("--raw", help="Skip the chat template.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> Text:
    """Text that neither Rich nor the terminal will take for an instruction."""
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], text))


def say(message: str) -> None:
    """To standard error, which leaves standard output to the results."""
    print(plain(message), file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table()
    for header in headers:
        table.add_column(plain(header), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    Console().print(table)


@contextmanager
def showing_progress() -> Iterator[Watch]:
    """A bar on a terminal, else a line a stage. What a library prints meanwhile goes to standard error."""
    console = Console(stderr=True)
    # No refresh thread: it would take time from the lane that is being timed.
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    bar = ProgressBar(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    task, last = bar.add_task(""), ("", 0)

    def watch(progress: Progress) -> None:
        nonlocal last
        percent = round(100 * (progress.fraction or 0))
        if not console.is_terminal and progress.stage != last[0]:
            say(progress.stage)
        elif (progress.stage, percent) != last:
            bar.update(task, description=progress.stage, completed=percent, refresh=True)
        last = progress.stage, percent

    with redirect_stdout(sys.stderr), bar:
        yield watch
