// The colours and margins that all charts share, taken from the page around `element`.
function chartTemplate(element) {
  const style = getComputedStyle(element);
  const token = (name) => style.getPropertyValue(name).trim();
  const rule = token("--border-color-primary");
  const axis = { gridcolor: rule, linecolor: rule, zerolinecolor: rule, fixedrange: true, automargin: true };
  return {
    layout: {
      font: { family: style.fontFamily, size: 12, color: token("--body-text-color-subdued") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      margin: { l: 48, r: 8, t: 8, b: 38 },
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hoverlabel: { bgcolor: token("--block-background-fill"), bordercolor: rule },
      xaxis: { ...axis, title: { standoff: 4 }, showline: true },
      yaxis: { ...axis, title: { standoff: 6 } },
    },
  };
}

function drawChart(plot, figure, template) {
  if (!plot.clientWidth) return; // hidden; it is drawn when it gets a size
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  Plotly.react(plot, figure.data, { ...figure.layout, ...size, template }, { displayModeBar: false });
}

// Shows a payload from markup.py in `host`. Charts that are there already are redrawn in place.
function drawReport(host, { html, figures }, onPick) {
  if (host.shown !== html) {
    const drawn = [...host.querySelectorAll(".drawing")];
    host.innerHTML = host.shown = html;
    host.querySelectorAll(".drawing").forEach((place) => {
      const old = drawn.shift();
      if (!old) return;
      old.style.height = place.style.height;
      old.classList.toggle("opens-compare", place.classList.contains("opens-compare"));
      place.replaceWith(old);
    });
    drawn.forEach((plot) => Plotly.purge(plot));
  }
  const template = chartTemplate(host);
  host.querySelectorAll(".drawing").forEach((plot, index) => {
    drawChart(plot, figures[index], template);
    plot.removeAllListeners?.("plotly_click");
    if (onPick && plot.classList.contains("opens-compare")) {
      plot.on?.("plotly_click", ({ points: [point] }) => point.customdata && onPick(point.customdata[0]));
    }
  });
}
