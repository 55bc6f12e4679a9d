// Runs once, with Gradio's `element`, `props` and `watch`, and a live panel's `frameEvent`.
// The value is a JSON list of figures.
const plots = element.querySelectorAll(".plot");

function draw() {
  const style = getComputedStyle(element);
  const token = (name) => style.getPropertyValue(name).trim();
  const rule = token("--border-color-primary");
  const axis = { gridcolor: rule, linecolor: rule, zerolinecolor: rule, fixedrange: true, automargin: true };
  const template = {
    layout: {
      font: { family: style.fontFamily, size: 12, color: token("--body-text-color-subdued") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      margin: { l: 48, r: 8, t: 8, b: 38 },
      showlegend: false, // the columns above are the legend
      hoverlabel: { bgcolor: token("--block-background-fill"), bordercolor: rule },
      xaxis: { ...axis, title: { standoff: 4 }, showline: true },
      yaxis: { ...axis, title: { standoff: 6 } },
    },
  };
  JSON.parse(props.value).forEach((figure, index) => {
    const plot = plots[index];
    if (!plot.clientWidth) return; // hidden; it is drawn when it gets a size
    const size = { width: plot.clientWidth, height: plot.clientHeight };
    Plotly.react(plot, figure.data, { ...figure.layout, ...size, template }, { displayModeBar: false });
  });
}

watch("value", draw);
addEventListener(frameEvent, draw);
new ResizeObserver(draw).observe(element); // which also draws the first time
new MutationObserver(draw).observe(document.body, { attributeFilter: ["class"] }); // light or dark
