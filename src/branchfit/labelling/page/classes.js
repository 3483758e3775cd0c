// Adding, describing, renaming, merging and removing classes.
async function showClasses() {
  await refresh();
  byId("class-list").replaceChildren(...project.classes.map(classRow));
  byId("welcome").hidden = project.classes.length > 1 && project.labelled > 0;
  byId("start").hidden = project.classes.length < 2 || project.labelled > 0;
}

function classRow({ name, description, count }) {
  const newName = element("input", { value: name, dir: "auto", className: "wide", required: true, ariaLabel: `The name of ${name}` });
  const newText = element("input", { value: description, placeholder: "What belongs in it", dir: "auto", className: "wide", ariaLabel: `What belongs in ${name}` });
  const change = (work) =>
    attempt(async () => {
      await work();
      await showClasses();
      byId("new-name").focus();
    });
  const remove = button("Remove", () => {
    if (!count || confirm(`Remove “${name}”, and take it from ${counted(count, "row")}?`)) {
      change(() => save({ kind: "remove", name }, `${name} is removed`));
    }
  });
  const form = element("form", { className: "line" }, newName, newText, element("span", { className: "aside size" }, counted(count, "row")));
  form.append(element("button", {}, "Save"), remove);
  form.onsubmit = (event) => {
    event.preventDefault();
    const to = newName.value.trim();
    const merges = to !== name && project.classes.some((own) => own.name === to);
    if (merges && !confirm(`Merge “${name}” into “${to}”?`)) return;
    change(async () => {
      if (newText.value !== description) await save({ kind: "add", name, description: newText.value }, `the description of ${name}`);
      if (to !== name) await save({ kind: "rename", name, to }, `${name} is ${merges ? "merged into" : "now"} ${to}`);
    });
  };
  return element("li", {}, form);
}

onSubmit("add-form", async () => {
  const name = byId("new-name").value.trim();
  if (project.classes.some((own) => own.name === name)) throw new Error("There is a class of that name already.");
  await save({ kind: "add", name, description: byId("new-description").value }, `the class ${name}`);
  byId("add-form").reset();
  byId("new-name").focus();
  await showClasses();
});
