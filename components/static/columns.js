// A finished text opens at its marked token. A growing one follows its end, by the stylesheet.
kvlens.watch("columns", () =>
  requestAnimationFrame(() => {
    for (const box of element.querySelectorAll(".scroll:not(.growing)")) {
      const mark = box.querySelector("mark");
      const depth = mark ? mark.getBoundingClientRect().bottom - box.getBoundingClientRect().top + box.scrollTop : 0;
      box.scrollTop = depth > box.clientHeight ? depth - box.clientHeight / 2 : 0;
    }
  }),
);
