"""A plan as markup and charts."""

from kvlens.plan import report
from kvlens.runs.plan import Plan

from ...shell import charts
from ...shell.theme import template

CHARTS = (
    ("Memory against context length", "Weights and cache at this batch. Below the dashed line, it fits."),
    ("Largest batch that fits", "Sequences of each length that the memory holds at once."),
)
_HTML = template("plan", report=report)
summary, working = _HTML.summary, _HTML.working


def figures(plan: Plan) -> str:
    return charts.payload([report.memory_figure(plan), report.batch_figure(plan)])
