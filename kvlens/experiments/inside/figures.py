"""The Plotly figures of a look inside the cache. Grey is the real thing, and orange the cache's copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvlens.report.document import Figure
from kvlens.report.labels import REFERENCE_COLOUR, lane_colour, plot_text
from kvlens.runs.inside import Attention, Group, InsideRun, States
from kvlens.units import KIB, MIB

ERROR_GAIN = 5  # the same for every cache, so that a paler picture always means a smaller error
SATURATED_SHARE = 0.02  # of a heatmap's numbers, which lie beyond the ends of its colour scale
SINK_COLUMNS = 4  # one column among fifty is easily missed
REAL, STORED = REFERENCE_COLOUR, lane_colour(1)
_SIGNED = [[0, "#053061"], [0.25, "#4393c3"], [0.5, "#f7f7f7"], [0.75, "#d6604d"], [1, "#67001f"]]
_PART_COLOURS = (STORED, lane_colour(2), lane_colour(3), lane_colour(4), lane_colour(5))
_WEIGHT_FLOOR = 1e-6  # a logarithmic axis has no zero
_NOTE = {"showarrow": True, "arrowhead": 2, "arrowcolor": "#172033", "bgcolor": "#ffffff", "borderpad": 2}
_NOTE |= {"font": {"color": "#172033", "size": 11}, "bordercolor": "#172033"}


def quoted(token: str) -> str:
    return "“" + token.replace("\n", "↵")[:24] + "”"


def _label(position: int, token: str) -> str:
    return plot_text(f"{position} {quoted(token)}")


def heatmaps(run: InsideRun, states: States, outlier: int | None, has_sink: bool) -> list[Figure]:
    """The real numbers, the stored ones and the error."""
    sizes = sorted(abs(number) for channel in states.exact for number in channel)
    limit = sizes[int((len(sizes) - 1) * (1 - SATURATED_SHARE))] or 1.0
    stored = [
        [float(f"{number + error:.4g}") for number, error in zip(*channel, strict=True)]
        for channel in zip(states.exact, states.error, strict=True)
    ]
    columns = [0] * (SINK_COLUMNS - 1) * has_sink + list(range(len(run.positions)))
    real = _heatmap(run, columns, states.exact, limit)
    notes = real["layout"]["annotations"] = []
    middle = len(states.exact) / 2
    is_high = outlier is None or outlier > middle
    if outlier is not None:
        where = {"x": len(columns) * 0.5, "y": outlier, "ax": 0, "ay": 30 if is_high else -30}
        notes.append(_NOTE | where | {"text": "outlier channel"})
    if has_sink:
        where = {"x": SINK_COLUMNS - 0.5, "y": middle * (0.3 if is_high else 1.7), "ax": 55, "ay": 0}
        notes.append(_NOTE | where | {"text": "sink token"})
    error = _heatmap(run, columns, states.error, limit / ERROR_GAIN)
    return [real, _heatmap(run, columns, stored, limit), error]


def _heatmap(run: InsideRun, columns: list[int], numbers: Sequence[Sequence[float]], limit: float) -> Figure:
    """`columns` index the shown tokens; one that comes several times is drawn that much wider."""
    positions = [run.positions[at] for at in columns]
    cuts = [at for at in range(1, len(columns)) if positions[at] > positions[at - 1] + 1]
    ticks = sorted({*range(0, len(columns) - 8, 12), len(columns) - 1})
    # Plotly would merge equal labels, so a repeat gets spaces.
    labels = [
        _label(run.positions[token], run.tokens[token]) + " " * columns[:at].count(token)
        for at, token in enumerate(columns)
    ]
    trace = {
        "type": "heatmap",
        "z": [[channel[at] for at in columns] for channel in numbers],
        "x": labels,
        "zmin": -limit,
        "zmax": limit,
        "colorscale": _SIGNED,
        "colorbar": {"thickness": 8, "outlinewidth": 0, "xpad": 4, "ypad": 0},
        "hovertemplate": "token %{x}<br>channel %{y}: %{z}<extra></extra>",
    }
    xaxis: dict[str, Any] = {"type": "category", "range": [-0.5, len(columns) - 0.5], "tickangle": 0}
    xaxis |= {"tickvals": ticks, "ticktext": [str(positions[at]) for at in ticks]}
    cut = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "#172033", "width": 2}}
    layout = {
        "xaxis": xaxis | {"title": {"text": "token" + " (the line marks a gap)" * bool(cuts)}},
        "yaxis": {"title": {"text": "channel"}, "range": [-0.5, len(numbers) - 0.5]},
        "shapes": [cut | {"x0": at - 0.5, "x1": at - 0.5} for at in cuts],
    }
    return {"data": [trace], "layout": layout}


def number_line(group: Group) -> Figure:
    """The real numbers above, each with a line down to its level."""
    pairs = list(zip(group.exact, group.stored, strict=True))
    stroke = 2.5 if len(group.levels) <= 32 else 1
    levels = {
        "x": group.levels,
        "y": [0] * len(group.levels),
        "mode": "markers",
        "marker": {"symbol": "line-ns-open", "size": 26, "color": STORED, "line": {"width": stroke}},
        "hovertemplate": "level %{x:.4g}<extra></extra>",
    }
    snaps = {
        "x": [x for pair in pairs for x in (*pair, None)],
        "y": [1, 0.15, None] * len(pairs),
        "mode": "lines",
        "line": {"color": REAL, "width": 0.7},
        "hoverinfo": "skip",
    }
    numbers = {
        "x": group.exact,
        "y": [1] * len(pairs),
        "customdata": group.stored,
        "mode": "markers",
        "marker": {"color": REAL, "size": 8, "opacity": 0.7},
        "hovertemplate": "%{x:.4g} is stored as %{customdata:.4g}<extra></extra>",
    }
    yaxis = {"tickvals": [0, 1], "ticktext": ["levels", "real"], "range": [-0.25, 1.15], "zeroline": False}
    layout = {"xaxis": {"showgrid": False, "zeroline": False}, "yaxis": yaxis, "hovermode": "closest"}
    return {"data": [levels, snaps, numbers], "layout": layout}


def top_tokens(attention: Attention) -> Figure:
    labels = [_label(token.position, token.token) for token in attention.top]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": labels,
            "x": shares,
            "marker": {"color": colour},
        }
        for name, shares, colour in (
            ("real keys", [token.exact for token in attention.top], REAL),
            ("stored keys", [token.quantized for token in attention.top], STORED),
        )
    ]
    xaxis = {"tickformat": ".0%", "hoverformat": ".1%"}
    yaxis = {"type": "category", "autorange": "reversed"}
    return {"data": bars, "layout": {"xaxis": xaxis, "yaxis": yaxis, "showlegend": True, "hovermode": "y"}}


def attention_line(run: InsideRun, attention: Attention) -> Figure:
    along = {"x0": run.positions[0], "dx": attention.tokens_a_point, "mode": "lines"}
    lines = [
        along | {"name": name, "y": [max(share, _WEIGHT_FLOOR) for share in shares], "line": line}
        for name, shares, line in (
            ("real keys", attention.exact, {"color": REAL, "width": 2}),
            ("stored keys", attention.quantized, {"color": STORED, "width": 1}),
        )
    ]
    margin = run.held_tokens / 50  # or the sink would hide behind the axis
    xaxis = {"title": {"text": "token"}, "range": [run.positions[0] - margin, run.prompt_tokens + margin]}
    yaxis = {"type": "log", "dtick": 1, "tickformat": "~%", "hoverformat": ".3%"}
    return {"data": lines, "layout": _lines_layout(xaxis, yaxis)}


def error_by_layer(run: InsideRun) -> Figure:
    keys, values = [layer.keys for layer in run.layers], [layer.values for layer in run.layers]
    scores = [layer.scores for layer in run.layers]
    if_known = [] if None in scores else [("scores", scores, STORED)]
    return _by_layer(run, [("keys", keys, lane_colour(2)), *if_known, ("values", values, lane_colour(3))])


def attention_by_layer(run: InsideRun) -> Figure:
    return _by_layer(run, [("attention moved", [layer.attention_moved for layer in run.layers], STORED)])


def _by_layer(run: InsideRun, series: Sequence[tuple[str, Sequence[float | None], str]]) -> Figure:
    layers = [layer.layer for layer in run.layers]
    lines = [
        {"name": name, "x": layers, "y": shares, "mode": "lines+markers", "line": {"color": colour}}
        for name, shares, colour in series
    ]
    xaxis = {"title": {"text": "layer (dashed: the one shown above)"}, "tickformat": "d"}
    layout = _lines_layout(xaxis, {"rangemode": "tozero", "tickformat": ".2~%", "hoverformat": ".2%"})
    chosen = {"x0": run.settings.layer, "x1": run.settings.layer, "yref": "paper", "y0": 0, "y1": 1}
    layout["shapes"] = [chosen | {"type": "line", "line": {"color": REAL, "width": 1, "dash": "dash"}}]
    return {"data": lines, "layout": layout}


def _lines_layout(xaxis: dict[str, Any], yaxis: dict[str, Any]) -> dict[str, Any]:
    xaxis = xaxis | {"showgrid": False, "zeroline": False}
    return {"xaxis": xaxis, "yaxis": yaxis, "showlegend": True, "hovermode": "x unified"}


def byte_bars(parts: Mapping[str, int], baseline: int) -> Figure:
    unit, size = ("MiB", MIB) if baseline >= MIB else ("KiB", KIB)
    rows = [
        ("this cache", name, held, colour)
        for (name, held), colour in zip(parts.items(), _PART_COLOURS, strict=False)
    ]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "y": [row],
            "x": [held / size],
            "marker": {"color": colour},
            "showlegend": row == "this cache",
            "hovertemplate": f"{name}: %{{x:.2f}} {unit}<extra></extra>",
        }
        for row, name, held, colour in [*rows, ("16-bit", "a 16-bit cache", baseline, REAL)]
    ]
    layout = {"barmode": "stack", "showlegend": True, "legend": {"traceorder": "normal"}}
    return {
        "data": bars,
        "layout": layout | {"xaxis": {"title": {"text": unit}}, "yaxis": {"autorange": "reversed"}},
    }
