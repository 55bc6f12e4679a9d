"""Runs on disk."""

from pathlib import Path

from pydantic import ValidationError

from kvlens.errors import InputError, describe_invalid
from kvlens.inputs.textfiles import read_json_object, write_atomically
from kvlens.runs.base import SCHEMA, Run


def save_run(run: Run, path: str | Path) -> None:
    write_atomically(path, run.to_json() + "\n")


def load_run(path: str | Path) -> Run:
    from kvlens.kinds import KINDS  # which imports the formats beside this module

    name = Path(path).name
    document = read_json_object(path)
    version, kind = document.get("schema"), document.get("kind")
    if isinstance(version, int) and version > SCHEMA:
        raise InputError(f"{name} was saved by a newer KV Lens (format {version}). Upgrade to open it.")
    if version != SCHEMA or not isinstance(kind, str) or kind not in KINDS:
        raise InputError(f"{name} is not a KV Lens run. Open a JSON file that KV Lens saved.")
    try:
        return KINDS[kind].run.model_validate(document)
    except ValidationError as error:
        raise InputError(f"{name} is a damaged run ({describe_invalid(error)}). Save it again.") from error
