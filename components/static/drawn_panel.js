// For a panel whose content is JSON: `draw` gets it when it changes, and when the size or the theme does.
async function keepDrawn(draw) {
  await kvlens.charts();
  let content, width;
  const redraw = () => draw(JSON.parse(content));
  kvlens.watch(panelName, (shown) => ((content = shown ?? props.value), (width = element.clientWidth), redraw()));
  new ResizeObserver(() => width !== (width = element.clientWidth) && redraw()).observe(element);
  new MutationObserver(redraw).observe(document.body, { attributeFilter: ["class"] });
}
