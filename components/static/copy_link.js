// The value holds a query. The link is shown as well as copied: a page on plain HTTP has no clipboard.
watch("value", async () => {
  if (!props.value) return;
  const link = `${location.origin}${location.pathname}#${JSON.parse(props.value).query}`;
  const line = element.querySelector("div");
  line.innerHTML = '<label class="notice link"><span>Link:</span><input readonly></label>';
  const field = line.querySelector("input");
  field.value = link;
  field.select();
  const copied = await navigator.clipboard?.writeText(link).then(() => true, () => false);
  if (copied) line.querySelector("span").textContent = "Link, copied:";
});
