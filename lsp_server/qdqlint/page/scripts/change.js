// Before and after the last edit that changed the results.

function showChange(change) {
  byId("change").hidden = !change;
  if (!change) return;
  const { measuredAt, pairs, caveat, diffs } = change;
  const title = element("h2", {}, "Before and after");
  fill(
    byId("change"),
    element("div", { className: "bar" }, title, remark(`Before: ${moment(measuredAt)}`)),
    element("dl", {}, pairs.map(pairTile)),
    caveat && remark(caveat),
    diffs.length > 0 && folded("edit", "The edit", diffs.map(diffBlock)),
  );
}

function pairTile({ name, before, after, difference, is_better: isBetter }) {
  const tone = isBetter === null ? "quiet" : isBetter ? "better" : "worse";
  const from = element("span", { className: "quiet" }, `${before} → `);
  return element(
    "div",
    {},
    element("dt", {}, name),
    element("dd", { className: "pair" }, from, element("strong", {}, after)),
    difference && element("dd", { className: tone }, difference),
  );
}
