"""`--dtype`, for every command that runs a model."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from kvlens.errors import InputError

_HELP = "Of the arithmetic: float32, bfloat16 or float16. KVLENS_DTYPE does the same."
_Dtype = Annotated[str | None, typer.Option(help=_HELP, show_default="float32 on a CPU, else 16 bits")]


def with_dtype(command: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(command)
    if "device" not in signature.parameters:
        return command

    @wraps(command)
    def run(dtype: str | None = None, **options: Any) -> None:
        if dtype and options.get("scheduler"):
            raise InputError("--dtype does not reach a cluster. Set KVLENS_DTYPE where its workers start.")
        if dtype:
            os.environ["KVLENS_DTYPE"] = dtype
        command(**options)

    option = inspect.Parameter("dtype", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_Dtype)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), option])  # type: ignore[attr-defined]
    return run
