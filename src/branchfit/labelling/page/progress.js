// The side panel: the score, its curve, and each class's count.
function showProgress() {
  const { classes, score, labelled, drawn, fewest, pool, total, encoded, skipped } = project;
  const last = score?.curve.at(-1);
  say("file", project.file);
  say("measure", project.multi ? "F1" : "Accuracy");
  say("accuracy", last ? percent(last.accuracy) : "–");
  say("interval", last ? `95% interval: ${Math.round(100 * last.low)}–${percent(last.high)}` : "");
  const whole = project.multi ? " F1 counts each class that is guessed rightly, guessed wrongly or missed." : "";
  say("scored", last
    ? `On ${counted(last.rows, "row")} drawn at random, each held out from the model.${whole}`
    : drawn >= fewest && classes.length > 1
    ? "The score is being worked out."
    : `Every fifth row is drawn at random, to score the model. The score needs ${fewest} of them, and has ${drawn}.`);
  byId("curve").replaceChildren(...(last ? [curve(score.curve)] : []));
  say("advice", !last ? "" : score.levelled
    ? "More labels seem to have stopped helping. Review the doubtful ones, and finish."
    : "More labels may still help.");
  say("count", `${labelled.toLocaleString("en")} labelled${skipped ? `, ${skipped} skipped` : ""}`);
  const most = Math.max(1, ...classes.map(({ count }) => count));
  byId("counts").replaceChildren(
    ...classes.map(({ name, count }) => withShare(element("li", {}, isolated(name), element("span", {}, count)), count / most)),
  );
  const sampled = total > pool ? `A sample of ${pool.toLocaleString("en")} of the file's ${counted(total, "text")}.` : `${counted(pool, "distinct text")}.`;
  say("pool", encoded < pool ? `${sampled} The model has read ${Math.floor((100 * encoded) / pool)}% so far.` : sampled);
}

function curve(points) {
  const drawn = (tag, attributes, ...children) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
  };
  // Each point has twice the labels of the one before.
  const x = (at) => 42 + (180 * at) / (points.length - 1);
  const y = (share) => 88 - 80 * share;
  const along = (key) => points.map((point, at) => `${x(at)},${y(point[key])}`);
  const text = (words, attributes) => drawn("text", { fill: "#56606b", ...attributes }, words);
  const described = points.map(({ labels, accuracy }) => `${percent(accuracy)} with ${labels}`).join(", ");
  return drawn(
    "svg",
    { viewBox: "0 0 236 118", role: "img", "aria-label": `The score by the number of labels: ${described}` },
    ...[0, 0.5, 1].flatMap((share) => [
      drawn("path", { d: `M38 ${y(share)}H226`, stroke: "#e3e6ea" }),
      text(percent(share), { x: 34, y: y(share) + 4, "text-anchor": "end" }),
    ]),
    drawn("polygon", { points: [...along("low"), ...along("high").reverse()].join(" "), fill: "#0b62a8", opacity: 0.15 }),
    drawn("polyline", { points: along("accuracy").join(" "), fill: "none", stroke: "#0b62a8", "stroke-width": 2 }),
    ...points.map(({ labels }, at) => text(labels, { x: x(at), y: 102, "text-anchor": "middle" })),
    text("labels", { x: 132, y: 115, "text-anchor": "middle" }),
  );
}
