"""`kvlens report`"""

from pathlib import Path
from typing import Annotated

import typer

from kvlens.cli import shared
from kvlens.report.export import export
from kvlens.report.kinds import drawing_saved
from kvlens.runs import load_run


def report(
    run_file: Annotated[Path, typer.Argument(help="A run that was saved as JSON.")], save: shared.Save = None
) -> None:
    """Show a saved run again, or export it to HTML, CSV or Markdown."""
    run = load_run(run_file).stopped()
    with drawing_saved(run, run_file.name):
        if save is None:
            shared.print_report(run)
        else:
            export(run, save)
            shared.say(f"Saved {save}")
