"""`kvlens app`"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvlens.cli import shared
from kvlens.errors import InputError


def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port.", show_default="7860")] = None,
    device: shared.Device = "auto",
    engine: shared.EngineName = "auto",
) -> None:
    """Serve the app."""
    from kvlens.engines.devices import choose_device
    from kvlens.engines.store import check_engine_name

    choose_device(device)
    check_engine_name(engine)
    package = "kvlens_app"  # the installed name of components/
    if importlib.util.find_spec(package) is None:
        package = "components"
        sys.path.insert(0, str(Path(__file__).parents[2]))
    try:
        importlib.import_module(f"{package}.launch").launch(
            host=host, port=port, device=device, engine=engine
        )
    except OSError as error:
        raise InputError(
            "Cannot listen there: the port is taken or the address is not this machine's. Try --port."
        ) from error
