"""The report of caches that grow with the batch."""

from kvlens.report.document import Block, Chart, Datum, Figure, Report, Table, Text
from kvlens.report.labels import REFERENCE_COLOUR, lane_colour, plot_text, short_spec, times
from kvlens.runs.growth import GrowthRun
from kvlens.units import MIB, format_bytes


def report(run: GrowthRun) -> Report:
    weights = run.environment.weight_bytes
    points = [(short_spec(lane.cache), point) for lane in run.lanes for point in lane.points]
    rows = [
        [cache, f"{point.batch:,}", format_bytes(point.cache_bytes), times(point.cache_bytes / weights)]
        for cache, point in points
    ]
    records: list[dict[str, Datum]] = [
        {"cache": cache, "batch": point.batch, "cache_bytes": point.cache_bytes, "weight_bytes": weights}
        for cache, point in points
    ]
    blocks: list[Block] = [
        Chart(_figure(run), "Cache and weights", "bytes really held, as conversations are added", 300),
        Table(["cache", "conversations", "held", "of the weights"], rows),
        Text(
            f"Each conversation is a copy of one prompt, with {run.cached_tokens:,} tokens in storage of its "
            "own. The model took one step for the whole batch before the bytes were counted.",
            aside=True,
        ),
    ]
    return Report(f"Cache growth on {run.settings.model}", blocks, records)


def _figure(run: GrowthRun) -> Figure:
    weights = {
        "name": "the weights",
        "x": [0, max(run.settings.batches)],
        "y": [run.environment.weight_bytes / MIB] * 2,
        "mode": "lines",
        "line": {"color": REFERENCE_COLOUR, "dash": "dash"},
    }
    caches = [
        {
            "name": plot_text(short_spec(lane.cache)),
            "x": [point.batch for point in lane.points],
            "y": [point.cache_bytes / MIB for point in lane.points],
            "mode": "lines+markers",
            "line": {"color": lane_colour(position), "width": 2.5},
        }
        for position, lane in enumerate(run.lanes, 1)
    ]
    layout = {
        "xaxis": {"title": {"text": "conversations at once (the batch)"}, "showgrid": False},
        "yaxis": {"title": {"text": "MiB"}, "rangemode": "tozero", "hoverformat": ".1f"},
        "showlegend": True,
    }
    return {"data": [weights, *caches], "layout": layout}
