// Runs once, after report.js. The panel's content is a payload from kvlens/report/markup.py.
const host = element.querySelector(".report-host");

keepDrawn((payload) =>
  drawReport(host, payload, (caches) => kvlens.openLink(`${new URLSearchParams({ model: payload.model, caches })}`)),
);
