// The text in view, and the keys that label it.
const NUMBERED = 9;
const WHY = { chosen: "Chosen by the model", random: "Drawn at random for the score, so it has no guess" };
const find = byId("find");

// `turn` is null when no row is left. It has a `cell` while an earlier label is being changed.
let turn, ticked, options, current, explained;
const editing = () => turn?.cell !== undefined;

async function nextTurn() {
  showTurn((await call("POST", "next")).turn);
}

function showTurn(next) {
  turn = next;
  ticked = new Set([turn?.cell ?? turn?.guess?.cell ?? []].flat());
  find.value = "";
  current = explained = null;
  say("why", !turn ? "" : editing() ? "Changing an earlier label" : WHY[turn.origin]);
  say("row", turn ? `row ${turn.row}` : "");
  const fields = turn?.fields ?? [{ text: "No text is left to label." }];
  byId("fields").replaceChildren(
    ...fields.flatMap(({ name, text }) => [
      ...(fields.length > 1 ? [element("div", { className: "aside" }, isolated(name))] : []),
      element("div", { className: "text", dir: "auto" }, text),
    ]),
  );
  byId("fields").scrollTop = 0;
  byId("legend").hidden = true;
  byId("guess").replaceChildren(...(turn?.guess ? ["Guess: ", element("b", {}, isolated(spelled(turn.guess.cell)))] : []));
  byId("answer").hidden = byId("accept").disabled = byId("skip").disabled = !turn;
  byId("unlabel").hidden = !editing();
  byId("skip").lastChild.textContent = editing() ? "Cancel" : "Skip";
  if (turn) showOptions();
}

function showOptions() {
  const chances = new Map(turn.guess?.probabilities);
  const typed = find.value.trim();
  // Someone else may have renamed one, which could then be neither saved nor unticked.
  ticked = new Set([...ticked].filter((name) => project.classes.some((own) => own.name === name)));
  const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase();
  const words = folded(typed).split(" ");
  let names = project.classes.map(({ name }) => name).filter((name) => words.every((word) => folded(name).includes(word)));
  // A few classes keep their numbers, which the fingers learn.
  if (project.classes.length > NUMBERED) names.sort((one, other) => (chances.get(other) ?? 0) - (chances.get(one) ?? 0));
  const first = (name) => (typed ? (folded(name) === folded(typed)) + (name === typed) : names.length > NUMBERED && ticked.has(name));
  names.sort((one, other) => first(other) - first(one));
  const shown = Math.max(NUMBERED, typed ? 0 : ticked.size);
  const digits = !typed && names.some((name) => /^[1-9]/.test(name)) ? " Type a space before a number." : "";
  say("more", names.length > shown ? `${names.length - shown} more: type to find them.${digits}` : "");
  options = names.slice(0, shown).map((name) => ({ name }));
  if (typed && !names.some((name) => folded(name) === folded(typed))) options.push({ name: typed, isNew: true });
  if (current !== null) current = options.length ? Math.min(current, options.length - 1) : null;
  byId("options").replaceChildren(
    ...options.map(({ name, isNew }, at) => {
      const item = element("li", { id: `option-${at}`, role: "option", className: at === current ? "current" : "", onclick: () => pick(at) });
      item.ariaSelected = String(ticked.has(name) && (project.multi || editing()));
      item.title = project.classes.find((own) => own.name === name)?.description ?? "";
      item.append(...(typed || at >= NUMBERED ? [] : [element("kbd", {}, at + 1)]), ...(isNew ? ["Add the class"] : []), isolated(name));
      if (chances.has(name)) item.append(element("span", { className: "end aside" }, percent(chances.get(name))));
      return withShare(item, chances.get(name) ?? 0);
    }),
  );
  find.setAttribute("aria-activedescendant", current === null ? "" : `option-${current}`);
  const offer = project.multi ? `Save: ${spelled([...ticked])}` : editing() ? "Keep the label" : "Accept the guess";
  byId("accept").lastChild.textContent = offer;
  byId("accept").disabled = !project.multi && !ticked.size;
  const likeliest = [...chances].sort((one, other) => other[1] - one[1])[0]?.[0];
  if (turn.guess) explain(current === null || options[current].isNew ? likeliest : options[current].name);
}

// It follows the text, so that nobody waits for the encoder.
async function explain(name) {
  if (explained === name) return;
  explained = name;
  const asked = turn;
  const { fields, starting_point } = await call("GET", "explanation", { key: asked.key, name }).catch(() => ({}));
  if (!fields || turn !== asked || explained !== name) return;
  const largest = Math.max(1e-9, ...fields.flat().map(([, amount]) => Math.abs(amount)));
  byId("fields").querySelectorAll(".text").forEach((box, at) => {
    const parts = fields[at].map(([text, amount]) => {
      if (!amount) return text;
      const part = element("span", { className: amount > 0 ? "for" : "against", title: amount.toFixed(3) }, text);
      part.style.setProperty("--strength", 0.7 * (Math.abs(amount) / largest) ** 1.5);
      return part;
    });
    // The words are the same, so a screen reader need not read them again.
    box.ariaLive = "off";
    box.replaceChildren(...parts);
  });
  say("explained", name);
  say("starting-point", `${starting_point < 0 ? "" : "+"}${starting_point.toFixed(2)}`);
  byId("legend").hidden = false;
}

function pick(at) {
  const option = options[at];
  if (!option) return;
  attempt(async () => {
    if (option.isNew) {
      await save({ kind: "add", name: option.name }, `the class ${option.name}`);
      await refresh();
    }
    if (!project.multi) return setLabel(option.name);
    if (!ticked.delete(option.name)) ticked.add(option.name);
    find.value = "";
    current = null;
    showOptions();
    find.focus();
  });
}

async function setLabel(cell) {
  const origin = editing() ? "search" : turn.origin;
  await save({ kind: "label", keys: [turn.key], cell, origin }, cell === null ? "no label" : spelled(cell));
  await moveOn();
}

async function moveOn() {
  await (editing() ? openView("review") : nextTurn().then(() => find.focus()));
}

byId("accept").onclick = () => attempt(() => setLabel(project.multi ? [...ticked] : [...ticked][0]));
byId("unlabel").onclick = () => attempt(() => setLabel(null));
byId("skip").onclick = () =>
  attempt(async () => {
    if (!editing()) await save({ kind: "skip", key: turn.key, origin: turn.origin }, "skipped");
    await moveOn();
  });

find.addEventListener("input", () => {
  current = find.value.trim() ? 0 : null;
  showOptions();
});

find.addEventListener("keydown", answerKey);

function answerKey(event) {
  if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  const move = (step) => () => {
    if (options.length) current = ((current ?? (step > 0 ? -1 : 0)) + step + options.length) % options.length;
    showOptions();
  };
  const scroll = (pages) => () => byId("fields").scrollBy(0, 0.8 * pages * byId("fields").clientHeight);
  const press = (id) => () => event.repeat || byId(id).hidden || byId(id).click();
  const always = { ArrowDown: move(1), ArrowUp: move(-1), PageDown: scroll(1), PageUp: scroll(-1) };
  always.Enter = current === null ? press("accept") : () => event.repeat || pick(current);
  const untyped = { ArrowRight: press("skip"), ArrowLeft: press("undo"), Delete: press("unlabel") };
  if (/^[1-9]$/.test(event.key)) untyped[event.key] = () => event.repeat || pick(event.key - 1);
  const work = always[event.key] ?? (find.value ? null : untyped[event.key]);
  if (!work || (!turn && event.key !== "ArrowLeft")) return;
  event.preventDefault();
  work();
}
