// Runs once, after report.js, with Gradio's `element`, `props` and `watch`, and a live panel's `frameEvent`.
// The value is a JSON list of figures.
const plots = element.querySelectorAll(".plot");

function draw() {
  const template = chartTemplate(element);
  JSON.parse(props.value).forEach((figure, index) => drawChart(plots[index], figure, template));
}

watch("value", draw);
addEventListener(frameEvent, draw);
new ResizeObserver(draw).observe(element); // which also draws the first time
new MutationObserver(draw).observe(document.body, { attributeFilter: ["class"] }); // light or dark
