// Searching, and reviewing earlier labels and skipped rows.
const listedText = (text) => element("div", { className: "text", dir: "auto" }, text);

function fillWithClasses(select, ...first) {
  const chosen = new Set([...select.selectedOptions].map(({ value }) => value));
  select.replaceChildren(...first, ...project.classes.map(({ name }) => new Option(name, name, false, chosen.has(name))));
}

function onSubmit(id, work) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(work);
  });
}

const tickedKeys = () => [...byId("found").querySelectorAll(":checked")].map(({ value }) => value);

async function search() {
  byId("found-class").multiple = project.multi;
  fillWithClasses(byId("found-class"), ...(project.multi ? [] : [new Option("Choose one", "")]));
  const words = byId("words").value.trim();
  if (!words) return;
  const { rows } = await call("GET", "search", { words, meaning: byId("how").value });
  const keys = tickedKeys();
  const box = (key) => element("input", { type: "checkbox", value: key, checked: keys.includes(key) });
  byId("found").replaceChildren(...rows.map(({ key, text }) => element("li", {}, element("label", {}, box(key), listedText(text)))));
  byId("all").checked = false;
  byId("found-form").hidden = !rows.length;
  const unread = byId("how").value === "true" && project.encoded < project.pool ? " The model has not read every text yet." : "";
  say("search-note", `${rows.length ? `Showing ${counted(rows.length, "row")}` : "No row without a label matches"}.${unread}`);
}

onSubmit("search-form", search);
byId("all").onchange = () => byId("found").querySelectorAll("input").forEach((box) => (box.checked = byId("all").checked));
onSubmit("found-form", async () => {
  const keys = tickedKeys();
  if (!keys.length) throw new Error("Tick the rows to label first.");
  const names = [...byId("found-class").selectedOptions].map(({ value }) => value);
  await save({ kind: "label", keys, cell: project.multi ? names : names[0], was: null }, `${spelled(names)}, for ${counted(keys.length, "row")}`);
  await search();
  byId("words").focus();
});

function reviewedRow({ key, text, cell }, ...buttons) {
  const change = button("Change", () => attempt(() => editRow(key)));
  const label = element("b", { className: "wide" }, isolated(spelled(cell)));
  return element("li", { className: "line" }, listedText(text), label, element("span", { className: "line end" }, ...buttons, change));
}

async function showLabelled(start = 0) {
  const query = { name: byId("filter-class").value, words: byId("filter-words").value, start };
  const { count, rows } = await call("GET", "labelled", query);
  byId("labelled")[start ? "append" : "replaceChildren"](...rows.map((row) => reviewedRow(row)));
  byId("older").hidden = byId("labelled").children.length >= count;
}

async function showSkipped(start = 0) {
  const { count, rows } = await call("GET", "skipped", { start });
  const listed = ({ key, text }) => element("li", { className: "line" }, listedText(text), button("Label", () => attempt(() => editRow(key))));
  byId("skipped")[start ? "append" : "replaceChildren"](...rows.map(listed));
  byId("skipped-part").hidden = !count;
  byId("older-skipped").hidden = byId("skipped").children.length >= count;
}

async function showDoubts() {
  byId("doubts").replaceChildren();
  say("doubts-note", "Looking for them…");
  const { rows, note } = await call("GET", "doubts").catch((error) => ({ rows: [], note: error.message }));
  const left = "Rows that were drawn for the score are left out, and so are classes with under four labels.";
  say("doubts-note", note ?? (rows.length ? `The likeliest mistakes come first. ${left}` : `It doubts none. ${left}`));
  byId("doubts").replaceChildren(
    ...rows.map((row) => {
      const decide = (cell) => () =>
        attempt(async () => {
          await save({ kind: "label", keys: [row.key], cell, was: row.cell }, spelled(cell));
          (item.nextSibling?.querySelector("button") ?? byId("filter-words")).focus();
          item.remove();
          await showLabelled();
        });
      const item = reviewedRow(row, button("Keep", decide(row.cell)), button(isolated(`Use “${spelled(row.suggested)}”`), decide(row.suggested)));
      return item;
    }),
  );
}

async function review() {
  fillWithClasses(byId("filter-class"), new Option("Any class", ""));
  showDoubts();
  await Promise.all([showSkipped(), showLabelled()]);
}

onSubmit("filter-form", () => showLabelled());
byId("older-skipped").onclick = () => attempt(() => showSkipped(byId("skipped").children.length));
byId("older").onclick = () => attempt(() => showLabelled(byId("labelled").children.length));
