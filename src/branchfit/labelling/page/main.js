// The views, the keys that work in all of them, and keeping up with the server.
const REFRESH_MS = 1500;
const VIEWS = {
  label: { focus: "find", load: nextTurn },
  search: { focus: "words", load: search },
  review: { focus: "filter-words", load: review },
  classes: { focus: "new-name", load: showClasses },
  finish: { focus: "train", load: showOutcome },
};
let view, lost;

async function openView(name, row) {
  await (row ? showTurn(row) : VIEWS[name].load());
  view = name;
  for (const tab of document.querySelectorAll("nav button")) {
    tab.ariaCurrent = String(tab.dataset.view === name);
    byId(tab.dataset.view).hidden = tab.dataset.view !== name;
  }
  byId(VIEWS[name].focus).focus();
}

async function refresh() {
  const names = () => JSON.stringify(project.classes.map(({ name }) => name));
  const before = names();
  const slow = setTimeout(() => say("problem", (lost = "The server has not answered yet. It may be busy or stuck.")), PATIENCE_MS);
  try {
    project = await call("GET", "status");
  } catch (error) {
    return say("problem", (lost = error.message));
  } finally {
    clearTimeout(slow);
  }
  if (project.failure || byId("problem").textContent === lost) say("problem", project.failure);
  showProgress();
  showOutcome();
  if (!view) return attempt(() => openView(project.classes.length < 2 ? "classes" : "label"));
  if (view === "label" && turn && names() !== before) showOptions();
}

// The first guess needs a moment after the classes change.
async function awaitGuess() {
  const asked = turn;
  if (view !== "label" || busy || !asked || asked.guess || asked.origin !== "chosen" || editing()) return;
  const answer = await call("POST", "next").catch(() => ({}));
  if (turn === asked && !busy && !find.value && !ticked.size && answer.turn?.key === asked.key && answer.turn.guess) showTurn(answer.turn);
}

const goTo = (name) =>
  attempt(async () => {
    await openView(name);
    say("saved", "");
  });

const undo = () =>
  attempt(async () => {
    const { undone } = await call("POST", "undo");
    say("saved", `Undone: ${{ label: "a label", skip: "a skip" }[undone.kind] ?? "a change to the classes"}.`);
    await refresh();
    await openView(view);
  });

byId("undo").onclick = undo;
for (const tab of document.querySelectorAll("nav button")) tab.onclick = () => goTo(tab.dataset.view);
byId("start").onclick = () => goTo("label");
onSubmit("token-form", refresh);

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const types = target.matches("select, input:not([type=checkbox])");
  if (event.isComposing || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (key.toLowerCase() !== "z" || (target.matches("input") && types && target.value)) return;
    undo();
  } else if (key === "Escape") document.querySelector("nav [aria-current=true]")?.focus();
  else if (view === "label" && (target === document.body || target.id === "fields")) {
    // After a click elsewhere on the page, the keys still label.
    if (key === "Tab" || key === "Shift") return;
    find.focus();
    return answerKey(event);
  } else {
    const name = !types && Object.keys(VIEWS).find((own) => own[0] === key.toLowerCase());
    if (!name) return;
    goTo(name);
  }
  event.preventDefault();
});

(async function keepUp() {
  await refresh();
  await awaitGuess();
  setTimeout(keepUp, REFRESH_MS);
})();
