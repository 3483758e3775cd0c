// A notebook includes this once for each output.
if (!window.branchfitListens) {
  window.branchfitListens = true;

  document.addEventListener("change", ({ target }) => {
    const widget = target.closest(".branchfit");
    if (!widget) return;
    if (target.matches(".mode")) {
      widget.dataset.mode = target.value;
      return;
    }
    const view = JSON.parse(widget.dataset.views)[target.selectedIndex];
    widget.querySelector(".sum").textContent = view.sum;
    widget.querySelector("output").textContent = "";
    widget.querySelectorAll(".token").forEach((token, index) => {
      const [classes, numbers] = view.tokens[index];
      token.className = `token ${classes}`;
      token.title = numbers;
    });
  });

  // A title alone is slow to show, and never shows on a touch screen.
  document.addEventListener("pointerover", ({ target }) => {
    if (target.matches?.(".branchfit .token")) {
      target.closest(".branchfit").querySelector("output").textContent = target.title;
    }
  });
}
