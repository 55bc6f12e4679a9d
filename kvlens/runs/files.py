"""Runs on disk."""

from importlib import import_module
from pathlib import Path

from pydantic import ValidationError

from kvlens.errors import InputError, describe_invalid
from kvlens.runs.base import SCHEMA, Run
from kvlens.textfiles import read_json_object, write_atomically

# Each has a module of its name in this package, with a class such as `CompareRun`.
_KINDS = ("compare", "verify", "bench", "sweep", "recall", "tune", "inside", "growth")


def save_run(run: Run, path: str | Path) -> None:
    write_atomically(path, run.to_json() + "\n")


def load_run(path: str | Path) -> Run:
    name = Path(path).name
    document = read_json_object(path)
    version, kind = document.get("schema"), document.get("kind")
    if isinstance(version, int) and version > SCHEMA:
        raise InputError(f"{name} was saved by a newer KV Lens (format {version}). Upgrade to open it.")
    if version != SCHEMA or not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(f"{name} is not a KV Lens run. Open a JSON file that KV Lens saved.")
    format_of_kind: type[Run] = getattr(import_module(f"kvlens.runs.{kind}"), f"{kind.title()}Run")
    try:
        return format_of_kind.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{name} is a damaged run ({describe_invalid(error)}). Save it again.") from error
