// The link is shown as well as copied: a page on plain HTTP has no clipboard.
function fill() {
  const field = element.querySelector("input");
  if (field) field.value = `${location.origin}${location.pathname}#${field.dataset.query}`;
  return field;
}

new MutationObserver(fill).observe(element, { subtree: true, childList: true, attributeFilter: ["data-query"] });
addEventListener("kvlens-copy", async () => {
  await new Promise(setTimeout); // until the panel is drawn
  const field = fill();
  if (!field?.offsetParent) return; // another view's
  field.select();
  field.scrollIntoView({ block: "nearest" });
  const copied = await navigator.clipboard?.writeText(field.value).then(() => true, () => false);
  if (copied) element.querySelector("span").textContent = "Link, copied:";
});
