// The map of a model's repeated blocks: a column for each block, and a row for each of its projections.

const known = (layers, key) => layers.map((layer) => layer[key]).filter((value) => value !== null && value < EXACT_DB);

/** `of` joins the layers of a cell or a row. `strength` is from 0 to 1, where 1 is the worst of all cells. */
const BLOCK_MEASURES = [
  {
    title: "Impact",
    total: "Sum",
    text: percent,
    of: (layers) => known(layers, "impact").reduce((sum, share) => sum + share, null),
    ends: (values) => [0, Math.max(...values)],
    strength: (value, [, worst]) => Math.sqrt(Math.max(value, 0) / worst),
  },
  {
    title: "Local SQNR",
    total: "Lowest",
    text: decibels,
    of: (layers) => known(layers, "local").reduce((least, value) => Math.min(least ?? value, value), null),
    ends: (values) => [Math.max(...values), Math.min(...values)],
    strength: (value, [best, worst]) => (best - value) / (best - worst),
  },
];
const MOST_NUMBERED_BLOCKS = 12;
const BLOCK_ADVICE = "Point at a cell for its figures, and click to choose its layer.";
const BLOCK_MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

/** Returns a function that marks the chosen layer. */
function showBlocks({ blockMaps, layers }, choose) {
  const layersOf = (indices) => indices.map((index) => layers[index]);
  const allCells = blockMaps.flatMap((map) => map.cells.flat()).map(layersOf);
  const measures = BLOCK_MEASURES.filter((measure) => allCells.some((cell) => measure.of(cell) !== null));
  byId("blocks-section").hidden = !measures.length;
  if (!measures.length) return () => {};

  let [buttons, chosen] = [new Map(), null];
  const mark = (layer) => {
    buttons.get(chosen)?.removeAttribute("aria-current");
    buttons.get((chosen = layer))?.setAttribute("aria-current", "true");
  };
  const tabs = measures.map((measure) => element("button", { onclick: () => draw(measure) }, measure.title));

  function draw(measure) {
    remember({ blockMeasure: measure.title });
    tabs.forEach((tab, index) => (tab.ariaPressed = measures[index] === measure));
    const ends = measure.ends(allCells.map(measure.of).filter((value) => value !== null));
    const cell = (members) => {
      const button = blockCell(members, measure, ends, choose);
      members.forEach((layer) => buttons.set(layer, button));
      return button;
    };
    fill(byId("blocks"), blockMaps.map((map) => blockTable(map, layersOf, measure, cell)));
    fill(byId("block-scale"), measure.text(ends[0]), element("span"), measure.text(ends[1]));
    fill(byId("block-readout"), BLOCK_ADVICE);
    mark(chosen);
  }
  fill(byId("block-measures"), tabs);
  draw(measures.find((measure) => measure.title === remembered().blockMeasure) ?? measures[0]);
  return mark;
}

function blockTable({ stack, blocks, projections, cells }, layersOf, measure, cell) {
  const rows = projections.map((projection, row) =>
    element(
      "tr",
      {},
      element("th", { className: "name", scope: "row" }, projection),
      element("td", { className: "figure" }, measure.text(measure.of(layersOf(cells[row].flat())))),
      cells[row].map((indices) => element("td", {}, indices.length > 0 && cell(layersOf(indices)))),
    ),
  );
  const headings = blocks.map((block) => element("th", { scope: "col" }, block));
  const total = element("th", { className: "figure" }, measure.total);
  const head = element("tr", {}, element("th", { className: "name" }, `${stack}*`), total, headings);
  const grid = element("table", { onkeydown: moveInBlocks }, element("thead", {}, head), element("tbody", {}, rows));
  grid.querySelector("button").tabIndex = 0;
  grid.classList.toggle("many", blocks.length > MOST_NUMBERED_BLOCKS);
  return element("div", {}, grid);
}

/** Several layers share a cell where a block has many numbered siblings. It stands for the worst of them. */
function blockCell(members, measure, ends, choose) {
  const [value, layer] = [measure.of(members), byImpact(members)[0] ?? members[0]];
  const others = members.length > 1 ? ` (the worst of ${members.length})` : "";
  const figures = `${layer.precision}, local ${decibels(layer.local)}, impact ${percent(layer.impact)}`;
  const text = `${layer.name}${others}: ${figures}`;
  const describe = () => fill(byId("block-readout"), text);
  const handlers = { onclick: () => choose(layer), onfocus: describe, onpointerenter: describe };
  const button = element("button", { tabIndex: -1, ariaLabel: text, ...handlers });
  button.classList.toggle("unmeasured", value === null);
  button.style.setProperty("--strength", `${100 * (measure.strength(value, ends) || 0)}%`);
  return button;
}

/** The map is one stop of the Tab key, and the arrow keys move within it, over any empty cells. */
function moveInBlocks(event) {
  const [move, from] = [BLOCK_MOVES[event.key], event.target.closest("td")];
  if (!move || !from) return;
  event.preventDefault();
  const { rows } = event.currentTarget;
  const cellAt = (steps) => rows[from.parentNode.rowIndex + steps * move[0]]?.cells[from.cellIndex + steps * move[1]];
  let steps = 1;
  while (cellAt(steps) && !cellAt(steps).querySelector("button")) steps++;
  const next = cellAt(steps)?.querySelector("button");
  if (!next) return;
  event.currentTarget.querySelector('[tabindex="0"]').tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}
