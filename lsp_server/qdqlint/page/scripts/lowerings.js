// The tables of `qdqlint inspect`: the steps of the chosen conversion, and each of its lowerings.

const OPEN_TABLES = 2;

/** Where a step changed the model, they are the evidence for the verdict, and so follow it. */
function showSteps(run) {
  const section = byId("steps-section");
  section.hidden = !run?.steps;
  if (section.hidden) return;
  byId(run.isChanged ? "answer" : "explorer").after(section);
  const { title, header, rows, text_columns } = run.steps;
  fill(byId("steps-title"), title);
  fill(byId("steps"), plainTable(header, rows, text_columns));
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
