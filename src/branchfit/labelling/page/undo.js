// Undoing and redoing, and saying what was.
const CHARACTERS_QUOTED = 50;

function described({ kind, keys, cell, text, name, to }) {
  const quoted = (words) => ["“", isolated(words), "”"];
  if (kind === "add") return ["adding or describing the class ", ...quoted(name)];
  if (kind === "remove") return ["removing the class ", ...quoted(name)];
  if (kind === "rename") return ["changing the class ", ...quoted(name), " to ", ...quoted(to)];
  const letters = [...text];
  const opening = letters.length > CHARACTERS_QUOTED ? `${letters.slice(0, CHARACTERS_QUOTED).join("")}…` : text;
  const rows = keys?.length > 1 ? [counted(keys.length, "row")] : quoted(opening);
  if (kind === "skip") return ["skipping ", ...rows];
  return cell === null ? ["removing the label of ", ...rows] : ["the label ", ...quoted(spelled(cell)), " for ", ...rows];
}

const undo = () =>
  attempt(async () => {
    const { undone } = await call("POST", "undo");
    // It had an earlier label, or another tab has given it one.
    const left = (undone.now ?? null) === null ? [] : [" Its label is now ", isolated(spelled(undone.now)), "."];
    byId("saved").replaceChildren("Undone: ", ...described(undone), ".", ...left);
    setRedoable(redoable + 1);
    await refresh();
    await openView(view);
  });

const redo = () =>
  attempt(async () => {
    const { redone } = await call("POST", "redo");
    byId("saved").replaceChildren("Redone: ", ...described(redone), ".");
    setRedoable(Math.max(0, redoable - 1));
    await refresh();
    await openView(view);
  });

// In a box that has been typed in, these keys belong to its text.
function undoKey(event) {
  const { target, shiftKey, repeat } = event;
  const letter = letterOf(event);
  const isTyping = target === find ? hasTyped : target.matches("input:not([type=checkbox])");
  if (!["z", "y"].includes(letter) || isTyping) return;
  event.preventDefault();
  if (repeat || byId("history").hidden) return;
  (shiftKey || letter === "y" ? redo : undo)();
}

byId("undo").onclick = undo;
byId("redo").onclick = redo;
