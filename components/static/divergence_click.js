// A click on the divergence chart opens that token, in the lane whose line is nearest.
element.addEventListener("kvlens-point", ({ target, detail: { points, event } }) => {
  const y = (event.changedTouches?.[0] ?? event).clientY - target.getBoundingClientRect().top;
  const distance = ({ bbox }) => Math.abs((bbox.y0 + bbox.y1) / 2 - y);
  const [point] = points.filter(({ data }) => data.meta?.lane).sort((one, other) => distance(one) - distance(other));
  const index = point && point.x - 1 - (point.data.meta.shift ?? 0); // below 0 in an earlier turn
  if (index >= 0) kvlens.act("compare", "inspect", { lane: point.data.meta.lane, index });
});
