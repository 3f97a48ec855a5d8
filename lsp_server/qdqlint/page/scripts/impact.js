// The layers that make most of the error at the model's output.

const RANKED_LAYERS = 8;

const byImpact = (layers) => layers.filter((layer) => layer.impact > 0).sort((a, b) => b.impact - a.impact);

/** Returns a function that marks the chosen layer. */
function showImpact(layers, choose) {
  const ranked = byImpact(layers);
  const [top, rest] = [ranked.slice(0, RANKED_LAYERS), ranked.slice(RANKED_LAYERS)];
  const rows = top.map((layer) => {
    const bar = element("span", { className: "share" });
    bar.style.width = `${(100 * layer.impact) / top[0].impact}%`;
    return element(
      "button",
      { className: layer.findings[0]?.severity ?? "", onclick: () => choose(layer) },
      element("span", { className: "name", title: layer.name }, layer.name),
      bar,
      element("span", { className: "figure" }, percent(layer.impact)),
    );
  });
  const remainder = rest.reduce((sum, layer) => sum + layer.impact, 0);
  const isMeasured = layers.some((layer) => layer.impact !== null);
  fill(
    byId("impact"),
    rows,
    rest.length > 0 && remark(`${counted(rest.length, "other layer")}: ${percent(remainder)}`),
    !top.length && remark(isMeasured ? "No layer adds any error." : "Impact was not measured."),
  );
  return (chosen) => rows.forEach((row, rank) => (row.ariaCurrent = top[rank] === chosen ? "true" : null));
}

/** Names the loss that impact is a share of, and sums it up by kind of op. */
function showImpactByOp({ loss, impactByOp, layers }) {
  fill(byId("loss"), loss);
  const count = (op) => layers.filter((layer) => layer.op === op).length.toLocaleString("en");
  const rows = impactByOp.map(([op, share]) => [op, count(op), percent(share)]);
  const table = [element("h3", {}, "By kind of op"), plainTable(["Op", "Layers", "Impact"], rows)];
  fill(byId("impact-by-op"), rows.length > 1 && table);
}
