// Runs once, after report.js. The value is a payload from kvlens/report/markup.py.
const host = element.querySelector(".report-host");

function draw() {
  const payload = JSON.parse(props.value);
  drawReport(host, payload, (cache) => {
    const detail = new URLSearchParams({ model: payload.model, cache }).toString();
    dispatchEvent(new CustomEvent("kvlens-open-compare", { detail }));
  });
}

let width = 0;
watch("value", draw);
addEventListener(frameEvent, draw);
new ResizeObserver(() => width !== (width = element.clientWidth) && draw()).observe(element);
new MutationObserver(draw).observe(document.body, { attributeFilter: ["class"] }); // light or dark
