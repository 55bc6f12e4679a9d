"""A report as HTML, for the app and for the exported page alike."""

import json
from html import escape
from importlib.resources import files
from itertools import groupby

from kvlens.report.document import Block, Chart, Report, Table, Text, Verbatim


def static_text(name: str) -> str:
    return (files("kvlens.report") / "static" / name).read_text(encoding="utf-8")


def payload(report: Report, caption: str, label: str = "", model: str = "") -> str:
    """What `drawReport` in report.js takes, as JSON that is safe inside a script element."""
    figures = [block.figure for block in report.blocks if isinstance(block, Chart)]
    document = {"html": body(report, caption, label), "figures": figures, "model": model}
    return json.dumps(document, separators=(",", ":")).replace("<", "\\u003c")


def body(report: Report, caption: str, label: str = "") -> str:
    badge = f'<b class="badge">{escape(label)}</b> ' if label else ""
    parts = [f"<header><h2>{escape(report.title)}</h2><p>{badge}{escape(caption)}</p></header>"]
    for are_charts, blocks in groupby(report.blocks, lambda block: isinstance(block, Chart)):
        markup = "".join(map(_block, blocks))
        parts.append(f'<div class="figures">{markup}</div>' if are_charts else markup)
    return f'<article class="report">{"".join(parts)}</article>'


def _block(block: Block) -> str:
    if isinstance(block, Chart):
        return (
            f'<figure class="{"wide" * block.wide}"><figcaption><b>{escape(block.title)}</b>'
            f"<span>{escape(block.key)}</span></figcaption>"
            f'<div class="drawing{" opens-compare" * block.opens_compare}" style="height:{block.height:d}px">'
            "</div></figure>"
        )
    heading = f"<h3>{escape(block.title)}</h3>" if block.title else ""
    match block:
        case Text():
            return f'{heading}<p class="{"quiet" * block.aside}">{escape(block.text)}</p>'
        case Verbatim():
            return f"{heading}<pre>{escape(block.text)}</pre>"
        case Table():
            head = "".join(f'<th scope="col">{escape(header)}</th>' for header in block.headers)
            rows = "".join(
                f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in block.rows
            )
            table = f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
            return f'{heading}<div class="table" tabindex="0">{table}</div>'
