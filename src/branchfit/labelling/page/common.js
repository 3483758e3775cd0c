// Talking to the server, and building elements. A user's text only ever becomes a text node.
const PATIENCE_MS = 5000;
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The project, as the server last described it.
let project = { classes: [], multi: false };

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
  throw new Error(detail ? `${detail[0].toUpperCase()}${detail.slice(1)}.` : `The server answered ${response.status}.`);
}

// One change at a time. A key that is pressed meanwhile would answer a text that nobody has seen.
let busy = false;

async function attempt(work) {
  if (busy) return;
  document.body.ariaBusy = String((busy = true));
  const slow = setTimeout(say, PATIENCE_MS, "problem", "The server has not answered yet. It may be busy or stuck.");
  try {
    await work();
    say("problem", "");
  } catch (error) {
    say("problem", error.message);
  }
  clearTimeout(slow);
  document.body.ariaBusy = String((busy = false));
  refresh();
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
}
