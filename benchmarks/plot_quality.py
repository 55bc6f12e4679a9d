"""Draw the points that `benchmarks.quality --json` saved. Needs Chromium on PATH."""

import argparse
import json
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright
from plotly.subplots import make_subplots

COLOURS = {
    "packed": "#0072B2",
    "quanto": "#E69F00",
    "quanto, keys per channel": "#D55E00",
    "hqq": "#009E73",
    "fp8": "#CC79A7",
}


def family(spec: str) -> str:
    return "quanto, keys per channel" if "axis_key" in spec else spec.replace(",", ":").partition(":")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("docs/quality.png"))
    arguments = parser.parse_args()
    results = [json.loads(path.read_text()) for path in arguments.results]
    figure = make_subplots(
        cols=len(results), shared_yaxes=True, subplot_titles=[result["model"] for result in results]
    )
    for column, result in enumerate(results, 1):
        for name, colour in COLOURS.items():
            points = [point for point in result["points"] if family(point["cache"]) == name]
            figure.add_scatter(
                x=[point["bits"] for point in points],
                y=[point["kl"] for point in points],
                text=[
                    "" if name == "fp8" else point["cache"].partition(":")[2].partition(",")[0]
                    for point in points
                ],
                textposition=[
                    "middle right" if "quanto" in name or "k4v2" in point["cache"] else "middle left"
                    for point in points
                ],
                textfont={"color": colour},
                mode="markers+text",
                marker={"color": colour, "size": 11},
                name=name,
                showlegend=column == 1,
                row=1,
                col=column,
            )
    figure.update_xaxes(title="measured bits per value at 4,096 tokens")
    figure.update_yaxes(type="log", dtick=1, exponentformat="power")
    figure.update_layout(
        template="plotly_white",
        margin={"t": 40, "r": 20},
        yaxis_title="mean KL, nats (lower is better)",
        legend={"orientation": "h", "y": -0.2},
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1100, "height": 520}
        )
        page.set_content(figure.to_html(config={"displayModeBar": False}, default_height="500px"))
        page.wait_for_selector(".point")
        page.screenshot(path=arguments.out)


if __name__ == "__main__":
    main()
