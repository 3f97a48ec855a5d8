// The tables of `qdqlint inspect`: the steps of the chosen conversion, and each of its lowerings.

const OPEN_TABLES = 2;

function showSteps(table) {
  byId("steps-section").hidden = !table;
  if (!table) return;
  const { title, header, rows, text_columns } = table;
  fill(byId("steps"), [element("p", { className: "quiet" }, title), plainTable(header, rows, text_columns)]);
}

function showLowerings(lowerings) {
  byId("lowerings-section").hidden = !lowerings.length;
  fill(byId("lowerings"), lowerings.map(loweringPart));
}

function loweringPart({ name, headline, notes, tables }) {
  const foldedTable = ({ title, header, rows, text_columns }, index) =>
    folded(`${name}: ${title}`, title, plainTable(header, rows, text_columns), index < OPEN_TABLES);
  return element(
    "div",
    {},
    element("h3", {}, name),
    element("p", {}, headline.join(" · ")),
    notes.map((note) => remark(note)),
    tables.map(foldedTable),
  );
}
