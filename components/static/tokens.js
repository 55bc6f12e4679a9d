// Tells the server which token was chosen, by a click or by the arrow keys.
function choose(token) {
  const lane = token.closest("[data-lane]").dataset.lane;
  element.querySelector(".chosen")?.classList.remove("chosen");
  token.classList.add("chosen");
  trigger("click", { lane: Number(lane), index: Number(token.dataset.index) });
}

element.addEventListener("click", (event) => {
  const token = event.target.closest("[data-index]");
  if (token) choose(token);
});

element.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
  if (!step) return;
  const chosen = event.target.querySelector(".chosen");
  const token = chosen ? chosen[step] : event.target.querySelector("[data-index]");
  if (token) choose(token);
});
