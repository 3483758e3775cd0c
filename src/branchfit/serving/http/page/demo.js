const TYPING_PAUSE_MS = 200;
const [token, head, fields, message, explanation] = ["token", "head", "fields", "message", "explanation"].map((id) =>
  document.getElementById(id),
);
let heads = new Map();
let asking = new AbortController();
let pause;

// Paths are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const authorization = token.value ? { Authorization: `Bearer ${token.value.trim()}` } : {};
  const response = await fetch(path, { ...options, headers: { ...options.headers, ...authorization } });
  if (response.ok) return response;
  if (response.status === 401) {
    document.getElementById("token-row").hidden = false;
    throw new Error(token.value ? "That token is wrong." : "Enter this service's token.");
  }
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.detail ?? `The service answered ${response.status}.`);
}

async function listHeads() {
  const latest = new Map(Object.entries((await (await call("heads")).json()).heads));
  const chosen = head.value;
  if (JSON.stringify([...latest]) !== JSON.stringify([...heads])) {
    heads = latest;
    head.replaceChildren(...[...heads.keys()].map((name) => new Option(name, name, false, name === chosen)));
  }
  if (!heads.size) throw new Error("No head is loaded. Copy one into the model's heads folder, and reload.");
}

function showFields() {
  const names = heads.get(head.value)?.fields ?? [];
  while (fields.children.length > names.length) fields.lastChild.remove();
  names.forEach((name, index) => {
    if (!fields.children[index]) {
      const box = Object.assign(document.createElement("textarea"), { dir: "auto", placeholder: "Type a text" });
      fields.appendChild(document.createElement("label")).append("", box);
    }
    fields.children[index].firstChild.data = name;
  });
}

async function explain() {
  asking.abort();
  asking = new AbortController();
  const entries = [...fields.children].map((label) => [label.firstChild.data, label.lastChild.value]);
  if (!entries.some(([, value]) => value)) return show("");
  explanation.ariaBusy = "true";
  const response = await call("explain", {
    method: "POST",
    headers: { "Content-Type": "application/json", Accept: "text/html" },
    body: JSON.stringify({ texts: [Object.fromEntries(entries)], heads: [head.value] }),
    signal: asking.signal,
  });
  show(await response.text());
}

// What the reader picked in the last widget is picked again in the next.
const picked = new Map();

function show(widget, problem = "") {
  message.textContent = problem;
  explanation.ariaBusy = "false";
  // The service has escaped every text and label in it.
  explanation.innerHTML = widget;
  for (const select of explanation.querySelectorAll("select")) {
    const option = [...select.options].find(({ value }) => value === picked.get(select.className));
    if (option) {
      option.selected = true;
      select.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }
}

function report(error) {
  if (error.name !== "AbortError") show("", error.message);
}

const update = () => {
  showFields();
  return explain().catch(report);
};
const reload = () => listHeads().then(update, report);

fields.addEventListener("input", () => {
  clearTimeout(pause);
  pause = setTimeout(update, TYPING_PAUSE_MS);
});
explanation.addEventListener("change", ({ target }) => picked.set(target.className, target.value));
head.addEventListener("change", update);
token.addEventListener("change", reload);
// Heads come and go while the reader is away, training one.
window.addEventListener("focus", reload);
reload().then(() => fields.querySelector("textarea")?.focus());
