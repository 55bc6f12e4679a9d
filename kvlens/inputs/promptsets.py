"""Sets of prompts: the shipped passages, and users' TXT, CSV and JSON Lines files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from kvlens import presets
from kvlens.errors import InputError
from kvlens.inputs.textfiles import MAX_FILE_BYTES, normalize_line_ends, read_text

SPLITS = ("auto", "lines", "paragraphs")
# What a column or a field of prompts is usually called, the likeliest first.
_USUAL_NAMES = ("prompt", "text", "passage", "question", "instruction", "content", "input", "query")
_CHAT_NAMES = ("messages", "conversations", "turns")
_HALVES = (("instruction", "input"), ("context", "question"))  # of one prompt, in order
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # read_text lets no such character through
_TITLE_ROWS = 10  # a header is looked for this far down
_RULE = re.compile(r"^-{3,}[ \t]*$", re.MULTILINE)
_NAME = re.compile(r"[^\W\d][\w-]{0,29}(?: [\w-]{1,20})?")

_Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def shipped_passages() -> list[str]:
    """Varied texts, each over 700 of SmolLM2's tokens. No cache is calibrated on them."""
    return [read_text(path).strip() for path in sorted((presets.folder() / "passages").glob("*.txt"))]


def read_prompt_set(path: str | Path, column: str | None = None, split: str = "auto") -> list[str]:
    """The prompts of a file, in order. `column` is a CSV column's name or its number from 1, or a JSON
    field's name. `split` says what parts the prompts of a text file."""
    return parse_prompt_set(read_text(path), Path(path).name, column, split)


def parse_prompt_set(text: str, name: str, column: str | None = None, split: str = "auto") -> list[str]:
    """The same from a file's text and name."""
    if split not in SPLITS:
        raise InputError(f"Unknown split {split!r}. Choose from {', '.join(SPLITS)}.")
    suffix, column = Path(name).suffix.lower(), (column or "").strip() or None
    try:
        if suffix in (".jsonl", ".ndjson", ".json") or re.match(
            r'\s*\{\s*"[^"\n]*"\s*:.*\}[ \t]*(\n|$)', text
        ):
            prompts = _from_json(text, column)
        elif suffix in (".csv", ".tsv") or column:
            prompts = _from_table(text, column)
        else:
            prompts = _from_text(text, split)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    prompts = [normalize_line_ends(prompt).strip() for prompt in prompts if prompt.strip()]
    if not prompts:
        raise InputError(f"{name} holds no prompts. Give a file with one on each line or row.")
    return prompts


def _from_text(text: str, split: str) -> list[str]:
    if split == "auto" and _RULE.search(text):
        return _RULE.split(text)
    paragraphs = re.split(r"\n\s*\n", text.strip())
    if split == "auto":  # in wrapped prose and in code, most lines carry on from the one before
        carried = [
            line[0].islower() or line[0].isspace()
            for paragraph in paragraphs
            for _, line in pairwise(paragraph.split("\n"))
        ]
        split = "paragraphs" if len(paragraphs) > 1 and 2 * sum(carried) > len(carried) else "lines"
    return paragraphs if split == "paragraphs" else text.split("\n")


def _from_json(text: str, field: str | None) -> list[str]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and re.match(r"\s*\[", text) and error.msg != "Extra data":
            raise InputError(f"line {error.lineno} is not valid JSON ({error.msg}). Mend it.") from error
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return [_text_of(_parse_line(number, line), field, f"line {number}") for number, line in lines]
    if isinstance(whole, dict) and isinstance(whole.get("prompts"), list):
        whole = whole["prompts"]
    items = whole if isinstance(whole, list) else [whole]
    return [_text_of(item, field, f"item {number}") for number, item in enumerate(items, 1)]


def _parse_line(number: int, line: str) -> Any:
    try:
        return json.loads(line.strip().lstrip("\ufeff").removesuffix(","), strict=False)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is too deep or too long")
        raise InputError(
            f"line {number} is not valid JSON ({reason}). Put one object on each line."
        ) from error


def _text_of(item: Any, field: str | None, place: str) -> str:
    if isinstance(item, dict):
        keys = list(item)
        found = _find_name(keys, [field] if field else [*_USUAL_NAMES, *_CHAT_NAMES])
        texts = [index for index, key in enumerate(keys) if isinstance(item[key], str)]
        if found is None and (field or len(texts) != 1):
            raise InputError(
                f"{place} has no field {field or 'prompt'!r}. Name one as the column: {_listed(keys)}."
            )
        chosen = texts[0] if found is None else found
        halves = ([_find_name(keys, [name]) for name in pair] for pair in _HALVES if not field)
        whole = next((pair for pair in halves if chosen in pair and set(pair) <= set(texts)), None)
        parts = [item[key] for index in whole or () for at, key in enumerate(keys) if at == index]
        item = "\n\n".join(part for part in parts if part.strip()) if whole else item[keys[chosen]]
    if isinstance(item, list):  # a chat
        turns = [turn.get("content", turn.get("value")) if isinstance(turn, dict) else turn for turn in item]
        item = "\n\n".join(turns) if all(isinstance(turn, str) for turn in turns) else None  # type: ignore[arg-type]
    if not isinstance(item, str) or re.search("[\ud800-\udfff]", item):
        raise InputError(f"the prompt of {place} is not text. Mend it, or name another field as the column.")
    return item


def _from_table(text: str, column: str | None) -> list[str]:
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's hint
        text = text[declared.end() - 1 :]
    delimiters = declared[1] if declared else _DELIMITERS
    number = int(column) if column and re.fullmatch(r"\d{1,6}", column, re.ASCII) else None
    names = [column] if column and number is None else _USUAL_NAMES
    delimiter, header_row = _find_header(text, delimiters, names) or (
        _guess_delimiter(text, delimiters),
        None,
    )
    rows = _rows(text, delimiter)
    if not rows:
        return []
    if header_row is None:
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        rows = rows[next(at for at, (_, cells) in enumerate(rows) if len(cells) >= width) :]  # past a title
        if column and number is None:
            raise InputError(f"there is no column {column!r}. The first row has {_listed(rows[0][1])}.")
        chosen = _longest_column(rows, width) if number is None else number - 1
        body = rows[_starts_with_header(rows, chosen) :]
    else:
        header, body = rows[header_row][1], rows[header_row + 1 :]
        width, chosen = len(header), (_find_name(header, names) or 0) if number is None else number - 1
    if not 0 <= chosen < width:
        raise InputError(f"there is no column {number}. Choose from 1 to {width}.")
    for line, cells in body:
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(
                f"line {line} has {len(cells)} cells where {width} were expected. "
                f"Put double quotes around a text that holds {delimiter!r}."
            )
    return [cells[chosen] for _, cells in body if chosen < len(cells)]


def _rows(text: str, delimiter: str, lenient: bool = False) -> list[_Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=not lenient)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if "expected after" in str(error) and (trimmed := _trim_after_quotes(text, delimiter)) != text:
            return _rows(trimmed, delimiter)
        raise InputError(
            f'the quotes of the row on line {line} do not pair up. Write a quote inside a text as "".'
        ) from error
    return rows


def _trim_after_quotes(text: str, delimiter: str) -> str:
    """Without the spaces that pad a quoted cell, which the strict reader refuses."""
    edge = re.escape(delimiter) + "\n"
    return re.sub(rf'((?<![^{edge}]) *"(?:[^"]|"")*+")[ \t]*?(?=[{edge}]|\Z)', r"\1", text)


def _find_header(text: str, delimiters: str, names: Sequence[str]) -> tuple[str, int] | None:
    """The delimiter and the row of a header that has one of the names."""
    found = []
    for delimiter in delimiters:
        for index, (_, cells) in enumerate(_rows(text[:20_000], delimiter, lenient=True)[:_TITLE_ROWS]):
            are_labels = all(len(cell) <= 60 and not cell.endswith((".", "?", "!")) for cell in cells)
            if are_labels and _find_name(cells, names) is not None:
                found.append((len(cells), -index, delimiter))
    if not found:
        return None
    width, index, delimiter = max(found)
    return (delimiter if width > 1 else _NO_DELIMITER), -index


def _guess_delimiter(text: str, delimiters: str) -> str:
    """The one that gives most rows the same number of cells, and is not merely punctuation."""
    best = (0.5, _NO_DELIMITER)
    for delimiter in delimiters:
        rows = [cells for _, cells in _rows(text[:1_000_000], delimiter, lenient=True)]
        if not rows:
            break
        width, count = Counter(map(len, rows)).most_common(1)[0]
        is_tight = len(re.findall(rf'{re.escape(delimiter)}(?:(?<!\d.)\S|[^\s\d]| *")', text)) >= count
        is_numbered = 2 * sum(cells[0].strip().isdigit() for cells in rows) >= count
        if width > 1 and (is_tight or is_numbered or delimiter in "\t|") and count / len(rows) > best[0]:
            best = (count / len(rows), delimiter)
    return best[1]


def _longest_column(rows: list[_Row], width: int) -> int:
    sizes = [sum(len(cells[at]) for _, cells in rows if at < len(cells)) for at in range(width)]
    ranked = sorted(sizes, reverse=True)
    longest = sizes.index(ranked[0])
    labels = sum(bool(_NAME.fullmatch(cells[longest].strip())) for _, cells in rows if longest < len(cells))
    if width > 1 and (ranked[0] < 2 * ranked[1] or labels == len(rows)):
        raise InputError(
            f"no one column clearly holds the prompts (line {rows[0][0]} has {_listed(rows[0][1])}). "
            "Choose the column by its name or number."
        )
    return longest


def _starts_with_header(rows: list[_Row], column: int) -> bool:
    """A name above cells that are mostly no names."""
    first, *others = [cells[column].strip() for _, cells in rows if 0 <= column < len(cells)] or [""]
    texts = [text for text in others if not _NAME.fullmatch(text)]
    return bool(_NAME.fullmatch(first)) and 2 * len(texts) > len(others)


def _find_name(cells: list[str], names: Sequence[str]) -> int | None:
    folded = [cell.strip().casefold() for cell in cells]
    spellings = (spelling for name in names for spelling in (name.casefold(), name.casefold() + "s"))
    return next((folded.index(spelling) for spelling in spellings if spelling in folded), None)


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:30]) for name in names[:12]) or "none"
