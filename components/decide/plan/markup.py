"""A plan as markup. A model's name and its notes can come from an upload, so all text is escaped."""

from collections.abc import Iterable
from html import escape

from kvlens.plan import report
from kvlens.report.labels import lane_colour, short_spec
from kvlens.runs.plan import Plan

from ...shell import charts, notices

CHARTS = (
    ("Memory against context length", "Weights and cache at this batch. Below the dashed line, it fits."),
    ("Largest batch that fits", "Sequences of each length that the memory holds at once."),
)


def summary(plan: Plan) -> str:
    headers, rows = report.table(plan)
    head = "".join(f'<th scope="col">{escape(header)}</th>' for header in headers)
    body = ""
    for place, (result, (name, *cells)) in enumerate(zip(plan.results, rows, strict=True)):
        fits = result.fits and not result.problem
        body += f'<tr data-fits="{str(fits).lower()}"><th scope="row">{_named(name, place)}</th>'
        body += "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>"
    return (
        f'<section class="card plan"><h2>Will {escape(plan.model)} fit?</h2>'
        f'<p class="room">{escape(report.room_line(plan))}</p>'
        f'<p class="aside">{escape(report.model_line(plan))} {escape(report.weights_line(plan))} '
        f"{escape(report.workload_line(plan))}</p>"
        f'<div class="table" tabindex="0"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
        f"{''.join(map(notices.error, report.problems(plan)))}{_remarks(plan.notes)}</section>"
    )


def figures(plan: Plan) -> str:
    return charts.payload([report.memory_figure(plan), report.batch_figure(plan)])


def working(plan: Plan) -> str:
    rows = [f"<dt>Memory</dt>{_lines(report.room_formula(plan))}"]
    for place, result in enumerate(plan.results):
        rows.append(
            f"<dt>{_named(short_spec(result.cache), place)}</dt>{_lines(report.cache_formula(plan, result))}"
        )
    caveats = [note for note in report.notes(plan) if note not in plan.notes]
    body = f"<dl>{''.join(rows)}</dl>{_remarks(caveats)}"
    return f'<section class="card plan"><h3>The arithmetic</h3>{body}</section>'


def _named(name: str, place: int) -> str:
    return f'<i class="swatch" style="--lane:{lane_colour(place)}"></i> {escape(name)}'


def _lines(lines: Iterable[str]) -> str:
    return f"<dd>{'<br>'.join(map(escape, lines))}</dd>"


def _remarks(notes: Iterable[str]) -> str:
    return "".join(f'<p class="aside">{escape(note)}</p>' for note in notes)
