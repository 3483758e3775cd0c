// Talking to the server, and building elements. A user's text only ever becomes a text node.
const PATIENCE_MS = 5000;
const SLOW = "The server has not answered yet. It may be busy or stuck.";
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The project, as the server last described it.
let project = { classes: [], multi: false };
const classNamed = (name) => project.classes.find((known) => known.name === name);

// A tab is one person. A reload keeps the name, and with it the row and what can be undone. A copied tab gets its own.
const labeller = (() => {
  const fresh = crypto.getRandomValues(new Uint32Array(3)).join("-");
  try {
    const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
    return (sessionStorage.labeller = (reloaded && sessionStorage.labeller) || fresh);
  } catch {
    return fresh;
  }
})();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const isolated = (text) => element("bdi", {}, text);
const spelled = (cell) => (Array.isArray(cell) ? cell.join(", ") || "no class" : cell);
const button = (text, onclick) => element("button", { type: "button", onclick }, text);

function withShare(made, share) {
  made.style.setProperty("--share", share);
  return made;
}

// A screen reader would announce the same words each time they were set.
function say(id, words) {
  if (byId(id).textContent !== words) byId(id).textContent = words;
}

class Unreachable extends Error {
  message = "The server cannot be reached. Run the same command again, and this page will go on.";
}

// Another tab has changed what was to be changed.
class Conflict extends Error {}

async function call(method, path, query = {}, body = undefined) {
  const secret = byId("token").value.trim();
  if (/[^!-~]/.test(secret)) throw new Error("That token is wrong.");
  const headers = { Labeller: labeller, "Content-Type": "application/json", ...(secret && { Authorization: `Bearer ${secret}` }) };
  let response, answer;
  try {
    response = await fetch(`${ROOT}api/${path}?${new URLSearchParams(query)}`, { method, headers, body: JSON.stringify(body) });
    answer = await response.text();
  } catch {
    throw new Unreachable();
  }
  byId("token-form").hidden = response.status !== 401;
  if (response.ok) return JSON.parse(answer);
  if (response.status === 401) throw new Error(secret ? "That token is wrong." : "Enter this server's token.");
  // A proxy answers so for a server that is down.
  if ([502, 503, 504].includes(response.status)) throw new Unreachable();
  const detail = response.headers.get("Content-Type") === "application/json" && JSON.parse(answer).detail;
  throw new (response.status === 409 ? Conflict : Error)(detail ? `${detail[0].toUpperCase()}${detail.slice(1)}.` : `The server answered ${response.status}.`);
}

// Changes are made one at a time, in the order in which they were asked for.
let queue = Promise.resolve();
let queued = 0;

function enqueue(work) {
  say("problem", project.failure ?? "");
  document.body.ariaBusy = String(++queued > 0);
  queue = queue.then(async () => {
    const slow = setTimeout(say, PATIENCE_MS, "problem", SLOW);
    try {
      await work();
      if (byId("problem").textContent === SLOW) say("problem", "");
    } catch (error) {
      if (error instanceof Conflict) await catchUp().catch(() => {});
      say("problem", error.message);
    }
    clearTimeout(slow);
    document.body.ariaBusy = String(--queued > 0);
    refresh();
  });
}

// For work that replaces what is in view. A key that is pressed meanwhile would answer a text that nobody has seen.
let busy = false;

function attempt(work) {
  if (busy) return;
  busy = true;
  enqueue(async () => {
    try {
      await work();
    } finally {
      busy = false;
    }
  });
}

// How many of this tab's actions were undone since its last new one.
let redoable = 0;

function setRedoable(count) {
  redoable = count;
  byId("redo").hidden = !count;
}

// The page says "saved" here and nowhere else.
async function save(action, words) {
  say("saved", "");
  try {
    await call("POST", "act", {}, action);
  } catch (error) {
    say("saved", "Not saved.");
    throw error;
  }
  byId("saved").replaceChildren("Saved: ", isolated(words));
  setRedoable(0);
}
