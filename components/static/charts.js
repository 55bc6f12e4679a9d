// Runs once, after report.js, with Gradio's `element`. The panel's content is a JSON list of figures.
const plots = element.querySelectorAll(".plot");

keepDrawn((figures) => {
  const template = chartTemplate(element);
  plots.forEach((plot, index) => {
    drawChart(plot, figures[index] ?? { data: [] }, template);
    plot.removeAllListeners?.("plotly_click");
    plot.on?.("plotly_click", (click) => plot.dispatchEvent(new CustomEvent("kvlens-point", { bubbles: true, detail: click })));
  });
});
