// Exporting and training.
let outcomeShown;

function showOutcome() {
  const { finished } = project;
  if (outcomeShown === (outcomeShown = JSON.stringify(finished)) || !finished) return;
  const { running, step, share, error, warnings, files, score, command, old_export: oldExport, old_model: oldModel } = finished;
  const line = (...parts) => element("p", {}, ...parts);
  const code = (text) => element("code", {}, text);
  const parts = running ? [line(step), element("progress", { ariaLabel: step, ...(share === null ? {} : { value: share }) })] : [];
  const warning = (text) => element("p", { className: "warning" }, text);
  if (files.table && oldExport) parts.push(warning("These files are old: the labels, the classes or your file have changed since. Finish again to bring them up to date."));
  else if (files.model && oldModel) parts.push(warning("The model is old: it was trained before the last changes. Export and train to bring it up to date."));
  if (files.model) parts.push(element("h2", {}, oldModel ? "The earlier model" : "The model is ready"));
  if (score) {
    const interval = `${Math.round(100 * score.low)}–${percent(score.high)}`;
    parts.push(
      line(`Its ${project.multi ? "F1" : "accuracy"} is `, element("b", {}, percent(score.accuracy)), ` (95% interval: ${interval}), on the ${counted(score.rows, "row")} that were drawn at random.`),
      element("p", { className: "aside" }, "The run's report scores every labelled row, drawn at random or not, so its figures can differ either way."),
    );
  } else if (files.model && !oldModel) parts.push(line("Too few rows were drawn at random to score it."));
  if (files.table) {
    parts.push(
      line(oldExport ? "The earlier export: " : "All rows, with your labels and with guesses in a column of their own: ", code(files.table)),
      line(oldExport ? "Its labelled rows: " : "Only the labelled rows, to train on: ", code(files.labels)),
    );
  }
  if (files.model) parts.push(line("The model and its report: ", code(files.model)), line("Next, classify a file: ", code(command)));
  parts.push(...[error, ...warnings].filter(Boolean).map(warning));
  byId("outcome").replaceChildren(...parts);
}

byId("train").onclick = () => attempt(() => call("POST", "finish", { train: true }));
byId("export").onclick = () => attempt(() => call("POST", "finish", { train: false }));
