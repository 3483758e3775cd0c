const TYPING_PAUSE_MS = 200;
const PATIENCE_MS = 3000;
const RETRY_MS = 3000;
const VISIBLE = /[^\s\p{Cc}\p{Cf}]/u;
// A proxy may serve the page under a prefix, with or without a last slash.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const [tokenForm, token, head, fields, notice, message, explanation] = [
  "token-form", "token", "head", "fields", "notice", "message", "explanation",
].map((id) => document.getElementById(id));

// The reader's head, texts by the place of their field, and choices in the widget. They last as long as the tab.
// `asked` is a class that the service explains only on request, and `predicted` is the one that was shown last.
const draft = { head: null, texts: [], picked: {}, asked: null, predicted: null, ...stored() };
let asking = new AbortController();
let next, listed, shown;

function stored() {
  try {
    return JSON.parse(sessionStorage.getItem(ROOT));
  } catch {
    return {};
  }
}

function store() {
  try {
    sessionStorage.setItem(ROOT, JSON.stringify(draft));
  } catch {
    // Storage is blocked or full. The draft then lasts until a reload.
  }
}

class Unreachable extends Error {
  message = "The service cannot be reached. Check that it is running. This page keeps trying.";
}

async function call(path, options) {
  const secret = token.value.trim();
  if (/[^!-~]/.test(secret)) throw new Error("That token is wrong.");
  const headers = { ...options.headers, ...(secret && { Authorization: `Bearer ${secret}` }) };
  let response, body;
  try {
    response = await fetch(ROOT + path, { ...options, headers });
    body = await response.text();
  } catch {
    throw new Unreachable();
  }
  if (response.ok) return body;
  if (response.status === 401) {
    tokenForm.hidden = false;
    throw new Error(secret ? "That token is wrong." : "Enter this service's token.");
  }
  const detail = response.headers.get("Content-Type") === "application/json" && JSON.parse(body).detail;
  // A proxy answers so for a service that is down.
  if (!detail && [502, 503, 504].includes(response.status)) throw new Unreachable();
  throw new Error(detail || `The service answered ${response.status}.`);
}

// The chosen head stays chosen when it goes, so that no other answers in its place.
function showHeads(loaded, refused, usual) {
  draft.head ??= loaded.has(usual) ? usual : (loaded.keys().next().value ?? null);
  const names = [...new Set([...loaded.keys(), ...refused.keys(), draft.head])].filter((name) => name !== null);
  const titles = names.map((name) => (loaded.has(name) ? name : `${name} (${refused.has(name) ? "refused" : "removed"})`));
  if (listed !== (listed = JSON.stringify(titles))) {
    head.replaceChildren(...names.map((name, at) => new Option(titles[at], name, false, name === draft.head)));
  }
  say(notice, headNotice(loaded, refused));
}

function headNotice(loaded, refused) {
  const name = draft.head;
  const instead = loaded.size ? "Choose another." : "No head is loaded: copy one into the model's heads folder.";
  if (name === null) return instead;
  if (!refused.has(name)) return loaded.has(name) ? "" : `The head “${name}” was removed. ${instead}`;
  const outcome = loaded.has(name) ? "Its last good version answers." : instead;
  return `The file of the head “${name}” was refused (${refused.get(name)}). ${outcome}`;
}

function showFields(names) {
  while (fields.children.length > names.length) fields.lastChild.remove();
  names.forEach((name, index) => {
    if (!fields.children[index]) {
      const box = Object.assign(document.createElement("textarea"), { dir: "auto", placeholder: "Type a text" });
      box.value = draft.texts[index] ?? "";
      box.addEventListener("input", () => (draft.texts[index] = box.value));
      fields.appendChild(document.createElement("label")).append("", box);
    }
    fields.children[index].firstChild.data = name;
  });
}

// Heads come and go while the service runs, so each explanation starts from their list.
async function explain(signal) {
  const listing = JSON.parse(await call("heads", { signal }));
  const [loaded, refused] = [listing.heads, listing.refused].map((byName) => new Map(Object.entries(byName)));
  showHeads(loaded, refused, listing.default);
  const names = loaded.get(draft.head)?.fields;
  showFields(names ?? (fields.children.length ? [...fields.children].map((label) => label.firstChild.data) : ["text"]));
  const entries = (names ?? []).map((name, index) => [name, draft.texts[index] ?? ""]);
  if (!entries.some(([, text]) => VISIBLE.test(text))) return "";
  const label = loaded.get(draft.head).labels.includes(draft.asked) ? draft.asked : undefined;
  return call("explain", {
    method: "POST",
    headers: { "Content-Type": "application/json", Accept: "text/html" },
    body: JSON.stringify({ texts: [Object.fromEntries(entries)], heads: [draft.head], label }),
    signal,
  });
}

// A screen reader would announce the same words each time they were set.
function say(element, words) {
  if (element.textContent !== words) element.textContent = words;
}

// A class that the reader picked is shown until the prediction changes.
function followPrediction() {
  const predicted = explanation.querySelector('[data-mode="contribution"]')?.dataset.predicted ?? draft.predicted;
  if (predicted === draft.predicted) return;
  delete draft.picked.view;
  Object.assign(draft, { asked: null, predicted });
  store();
}

function show(widget, problem = "") {
  say(message, problem);
  explanation.ariaBusy = "false";
  if (widget === shown) return;
  // The service has escaped every text and label in it.
  explanation.innerHTML = shown = widget;
  explanation.querySelector("optgroup")?.removeAttribute("disabled");
  followPrediction();
  for (const select of explanation.querySelectorAll("select")) {
    const option = [...select.options].find(({ value }) => value === draft.picked[select.className]);
    if (option) {
      option.selected = true;
      select.dispatchEvent(new Event("change", { bubbles: true }));
    }
  }
}

// It runs on through further typing, which would otherwise keep an old prediction in view.
let waiting = null;

async function update() {
  clearTimeout(next);
  asking.abort();
  const { signal } = (asking = new AbortController());
  waiting ??= setTimeout(show, PATIENCE_MS, "", "The service has not answered yet. It may be busy or stuck.");
  const [widget, error] = await explain(signal).then((widget) => [widget], (error) => ["", error]);
  if (signal.aborted) return;
  clearTimeout(waiting);
  waiting = null;
  show(widget, error?.message);
  if (error instanceof Unreachable) next = setTimeout(update, RETRY_MS);
}

function changed(pause) {
  store();
  asking.abort();
  explanation.ariaBusy = "true";
  clearTimeout(next);
  next = setTimeout(update, pause);
}

fields.addEventListener("input", () => changed(TYPING_PAUSE_MS));
head.addEventListener("change", () => {
  draft.head = head.value;
  changed(0);
});
explanation.addEventListener("change", ({ target }) => {
  draft.picked[target.className] = target.value;
  const { label } = target.selectedOptions[0].dataset;
  if (label && JSON.parse(label) !== draft.asked) {
    draft.asked = JSON.parse(label);
    changed(0);
  }
  store();
});
tokenForm.addEventListener("submit", (event) => {
  event.preventDefault();
  update();
});
window.addEventListener("focus", update);
document.getElementById("docs").href = `${ROOT}docs`;
update().then(() => fields.querySelector("textarea")?.focus());
