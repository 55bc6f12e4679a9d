"""Users' files: read however they were saved, and written so that a crash loses nothing."""

import json
import os
import re
from pathlib import Path
from typing import Any

import chardet

from kvlens.errors import InputError
from kvlens.units import MIB, format_bytes

MAX_FILE_BYTES = 64 * MIB
# One code page for each script. Between two of one script, a short text is often taken for the wrong one.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "big5", "cp932", "cp949"),
)
_TERMINAL_CODES = bytes.maketrans(b"\x1a\x1b", b"  ")  # text has them, and chardet takes them for binary
_NOT_TEXT = re.compile(r"\A\{\\rtf|[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def expanded(path: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises on a `~name` that is nobody's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: str | Path) -> str:
    """The file's text with `\\n` line ends, from Unicode or a common Windows code page."""
    path = expanded(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{str(path)!r} cannot be the name of a file. Check the path.") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(
            f"{path.name} is over the limit of {format_bytes(MAX_FILE_BYTES)}. Use a smaller file."
        )
    text = _decode(data)
    if text is None:
        raise InputError(f"{path.name} is not a plain text file. Save it as text (UTF-8) and try again.")
    return normalize_line_ends(text)


def normalize_line_ends(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    sample = data.translate(_TERMINAL_CODES)
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)["encoding"]
    try:
        text = data.decode(encoding).lstrip("\ufeff").removesuffix("\x1a") if encoding else None  # DOS's ^Z
    except UnicodeDecodeError:
        return None
    return None if text is None or _NOT_TEXT.search(text) else text


def read_json_object(path: str | Path) -> dict[str, Any]:
    name = Path(path).name
    text = read_text(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error.msg} (line {error.lineno}).") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} is nested too deeply, or holds a number too long, to be read.") from error
    if not isinstance(document, dict):
        raise InputError(f"{name} must hold one JSON object, in braces.")
    return document


def check_writable(path: str | Path) -> None:
    """Refuse an output path before the work is done, not after."""
    path = expanded(path).absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}. Give a file name in a folder that you can write to.")


def write_atomically(path: str | Path, text: str) -> None:
    """Afterwards the file holds its old content or all of the new, whenever the process dies."""
    path = expanded(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
