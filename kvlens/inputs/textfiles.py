"""Users' files: read however they were saved, and written so that a crash loses nothing."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from kvlens.errors import InputError
from kvlens.units import MIB, format_bytes

MAX_FILE_BYTES = 64 * MIB
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"{\\rtf")
_CONTROL_CHARACTERS = frozenset(map(chr, range(32))) - frozenset("\t\n\r\f\v\x1b")


def read_text(path: str | Path) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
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
    if data.startswith(_BINARY_SIGNATURES):
        return None
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding).lstrip("\ufeff").removesuffix("\x1a")  # DOS ends files with ^Z
        except UnicodeDecodeError:
            continue
        if _CONTROL_CHARACTERS.isdisjoint(text):
            return text
    return None


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return [encoding]
    if b"\0" not in data:
        return ["utf-8"] if data.startswith(codecs.BOM_UTF8) else ["utf-8", "cp1252"]
    # UTF-16 without a mark: spaces and Latin letters leave their zero bytes all on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) < len(data) / 40 or min(even, odd) > max(even, odd) / 8:
        return []
    return ["utf-16-le" if odd > even else "utf-16-be"]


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
    path = Path(path).expanduser().absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}. Give a file name in a folder that you can write to.")


def write_atomically(path: str | Path, text: str) -> None:
    """Afterwards the file holds its old content or all of the new, whenever the process dies."""
    path = Path(path).expanduser()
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
