// A notebook includes this once for each output.
if (!window.branchfitListens) {
  window.branchfitListens = true;

  const isolated = (text) => Object.assign(document.createElement("bdi"), { textContent: text });

  const quote = ([text, amount, raises]) => {
    const item = document.createElement("li");
    item.dataset.raises = raises;
    item.append(isolated(text), " ", Object.assign(document.createElement("span"), { textContent: amount }));
    return item;
  };

  const point = (word) => {
    const widget = word.closest(".branchfit");
    widget.querySelector(".current")?.classList.remove("current");
    word.classList.add("current");
    widget.querySelector("output").replaceChildren(isolated(word.textContent), `: ${word.title}`);
  };

  document.addEventListener("change", ({ target }) => {
    const widget = target.closest(".branchfit");
    if (!widget) return;
    if (target.matches(".mode")) {
      widget.dataset.mode = target.value;
      return;
    }
    const view = JSON.parse(widget.dataset.views)[target.selectedIndex];
    // The class has not been explained yet, and the page around the widget asks for it.
    if (!view) return;
    const current = widget.querySelector(".current");
    widget.querySelector(".sum").textContent = view.sum;
    widget.querySelectorAll(".subject").forEach((subject) => (subject.textContent = view.subject));
    widget.querySelector(".sentences ul")?.replaceChildren(...view.sentences.map(quote));
    widget.querySelector(".strongest ul")?.replaceChildren(...view.words.map(quote));
    widget.querySelectorAll(".word").forEach((word, index) => {
      const [classes, numbers] = view.shades[index];
      word.className = `word ${classes}`;
      word.title = numbers;
    });
    if (current) point(current);
  });

  // A title alone is slow to show, and never shows on a touch screen. Not `pointerover`, which also fires when the
  // arrow keys scroll a word under a resting pointer.
  for (const kind of ["pointermove", "pointerdown"]) {
    document.addEventListener(kind, ({ target }) => target.matches?.(".branchfit .word:not(.current)") && point(target));
  }

  // A text is one stop for the Tab key, however many words it has.
  document.addEventListener("keydown", (event) => {
    if (!event.target.matches?.(".branchfit .text") || event.altKey || event.ctrlKey || event.metaKey) return;
    const words = [...event.target.querySelectorAll(".word")];
    const at = words.findIndex((word) => word.matches(".current"));
    const right = event.target.matches(":dir(rtl)") ? -1 : 1;
    const to = { ArrowRight: at + right, ArrowLeft: at - right, Home: 0, End: words.length - 1 }[event.key];
    if (to === undefined || !words.length) return;
    event.preventDefault();
    event.stopPropagation();
    const word = words[Math.max(0, Math.min(to, words.length - 1))];
    point(word);
    word.scrollIntoView({ block: "nearest" });
  }, true);
}
