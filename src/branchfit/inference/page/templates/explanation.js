// A notebook includes this once for each output.
if (!window.branchfitListens) {
  window.branchfitListens = true;

  const isolated = (text) => Object.assign(document.createElement("bdi"), { textContent: text });

  const point = (token) => {
    const widget = token.closest(".branchfit");
    widget.querySelector(".current")?.classList.remove("current");
    token.classList.add("current");
    widget.querySelector("output").replaceChildren(isolated(token.dataset.sign ?? token.textContent), `: ${token.title}`);
  };

  document.addEventListener("change", ({ target }) => {
    const widget = target.closest(".branchfit");
    if (!widget) return;
    if (target.matches(".mode")) {
      widget.dataset.mode = target.value;
      return;
    }
    const view = JSON.parse(widget.dataset.views)[target.selectedIndex];
    const current = widget.querySelector(".current");
    widget.querySelector(".sum").textContent = view.sum;
    widget.querySelector(".subject")?.replaceChildren(view.subject);
    widget.querySelector(".strongest ul").replaceChildren(
      ...view.strongest.map(([word, amount]) => {
        const item = document.createElement("li");
        item.append(isolated(word), ` ${amount}`);
        return item;
      }),
    );
    widget.querySelectorAll(".token").forEach((token, index) => {
      const [classes, numbers] = view.tokens[index];
      token.className = `token ${classes}`;
      token.title = numbers;
    });
    if (current) point(current);
  });

  // A title alone is slow to show, and never shows on a touch screen. Not `pointerover`, which also fires when the
  // arrow keys scroll a token under a resting pointer.
  for (const kind of ["pointermove", "pointerdown"]) {
    document.addEventListener(kind, ({ target }) => target.matches?.(".branchfit .token:not(.current)") && point(target));
  }

  // A text is one stop for the Tab key, however many tokens it has.
  document.addEventListener("keydown", (event) => {
    if (!event.target.matches?.(".branchfit .text") || event.altKey || event.ctrlKey || event.metaKey) return;
    const tokens = [...event.target.querySelectorAll(".token")];
    const at = tokens.findIndex((token) => token.matches(".current"));
    const right = event.target.matches(":dir(rtl)") ? -1 : 1;
    const to = { ArrowRight: at + right, ArrowLeft: at - right, Home: 0, End: tokens.length - 1 }[event.key];
    if (to === undefined || !tokens.length) return;
    event.preventDefault();
    event.stopPropagation();
    const token = tokens[Math.max(0, Math.min(to, tokens.length - 1))];
    point(token);
    token.scrollIntoView({ block: "nearest" });
  }, true);
}
