// The kinds of op and the layers that make most of the error at the model's output.

const RANKED = 8;

const byImpact = (layers) => layers.filter((layer) => layer.impact > 0).sort((a, b) => b.impact - a.impact);

function shareCells(label, share, largest) {
  const bar = element("span", { className: "share" });
  bar.style.width = `${(100 * share) / largest}%`;
  return [label, bar, element("span", { className: "figure" }, percent(share))];
}

function remainder(shares, noun) {
  const sum = shares.reduce((total, share) => total + share, 0);
  return shares.length > 0 && remark(`${counted(shares.length, noun)}: ${percent(sum)}`);
}

const withoutImpact = (layers) =>
  remark(layers.some((layer) => layer.impact !== null) ? "No layer adds any error." : "Impact was not measured.");

/** Returns a function that marks the chosen layer. */
function showImpact(layers, choose) {
  const ranked = byImpact(layers);
  const top = ranked.slice(0, RANKED);
  const rows = top.map((layer) =>
    element(
      "button",
      { className: `row ${layer.findings[0]?.severity ?? ""}`, onclick: () => choose(layer) },
      shareCells(element("span", { className: "name" }, breakable(layer.name)), layer.impact, top[0].impact),
    ),
  );
  const rest = ranked.slice(RANKED).map((layer) => layer.impact);
  fill(byId("impact"), rows, remainder(rest, "other layer"), !top.length && withoutImpact(layers));
  return (chosen) => rows.forEach((row, rank) => (row.ariaCurrent = top[rank] === chosen ? "true" : null));
}

/** Names the loss that impact is a share of, and sums it up by kind of op. */
function showImpactByOp({ loss, impactByOp, layers }) {
  fill(byId("loss"), loss);
  const rows = impactByOp.slice(0, RANKED).map(([op, share]) => {
    const count = layers.filter((layer) => layer.op === op).length.toLocaleString("en");
    const label = element("span", { className: "name" }, op, element("span", { className: "quiet" }, ` ×${count}`));
    return element("div", { className: "row" }, shareCells(label, share, impactByOp[0][1]));
  });
  const rest = impactByOp.slice(RANKED).map(([, share]) => share);
  fill(byId("impact-by-op"), rows, remainder(rest, "other kind"), !rows.length && withoutImpact(layers));
}
