// Exporting and training.
let outcomeShown;

function showOutcome() {
  const { finished } = project;
  if (outcomeShown === (outcomeShown = JSON.stringify(finished)) || !finished) return;
  const { running, step, share, error, warnings, files, score, command } = finished;
  const line = (...parts) => element("p", {}, ...parts);
  const code = (text) => element("code", {}, text);
  const parts = running ? [line(step), element("progress", { ariaLabel: step, ...(share === null ? {} : { value: share }) })] : [];
  if (files.model) parts.push(element("h2", {}, "The model is ready"));
  if (score) {
    const interval = `${Math.round(100 * score.low)}–${percent(score.high)}`;
    parts.push(
      line("Its accuracy is ", element("b", {}, percent(score.accuracy)), ` (95% interval: ${interval}), on the ${counted(score.rows, "row")} that were drawn at random.`),
      element("p", { className: "aside" }, "The run's report also scores the chosen rows, which are harder, so its figures will be lower."),
    );
  } else if (files.model) parts.push(line("Too few rows were drawn at random to score it."));
  if (files.table) {
    parts.push(
      line("All rows, with your labels and with guesses in a column of their own: ", code(files.table)),
      line("Only the labelled rows, to train on: ", code(files.labels)),
    );
  }
  if (files.model) parts.push(line("The model and its report: ", code(files.model)), line("Next, classify a file: ", code(command)));
  parts.push(...[error, ...warnings].filter(Boolean).map((text) => element("p", { className: "warning" }, text)));
  byId("outcome").replaceChildren(...parts);
}

byId("train").onclick = () => attempt(() => call("POST", "finish", { train: true }));
byId("export").onclick = () => attempt(() => call("POST", "finish", { train: false }));
