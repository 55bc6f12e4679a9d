// Passes a link's settings to the server: those in the address, and those of a chart's point.
function open(query) {
  if (/(^|&)(view|cache|preset)=/.test(query)) trigger("submit", { query });
}

addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("kvlens-open-compare", (event) => open(event.detail));
open(location.hash.slice(1) || location.search.slice(1));
