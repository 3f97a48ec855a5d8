// The table of layers. Only the rows near the visible ones are in the DOM.

const ROWS_IN_DOM = 150;

/** `first` is the direction of the first click: towards the worst layer. */
const COLUMNS = [
  { key: "index", title: "#", width: 54, show: (index) => `${index + 1}`, first: 1 },
  { key: "name", title: "Layer", first: 1 },
  { key: "op", title: "Op", width: 90, first: 1 },
  { key: "precision", title: "Precision", width: 140, first: 1 },
  { key: "local", title: "Local", width: 72, show: decibels, first: 1 },
  { key: "propagated", title: "Propagated", width: 106, show: decibels, first: 1 },
  { key: "weight", title: "Weight", width: 76, show: decibels, first: 1 },
  { key: "impact", title: "Impact", width: 78, show: percent, first: -1 },
  { key: "bytes", title: "Size", width: 80, show: (bytes) => (bytes ? size(bytes) : MISSING), first: -1 },
];

class LayerTable {
  #layers = [];
  #shown = [];
  #chosen = null;
  #firstInDom = null;
  #drawnRowPx = null;
  #rows = new Map();
  #order = remembered().order ?? { key: "index", direction: 1 };
  #scroller = byId("scroller");
  #threshold;
  #choose;

  constructor(threshold, choose) {
    this.#threshold = threshold;
    this.#choose = choose;
    fill(byId("layers").tHead.rows[0], COLUMNS.map((column) => this.#heading(column)));
    byId("filter").value = remembered().filter ?? "";
    byId("only-flagged").checked = remembered().onlyFlagged;
    byId("filter").oninput = byId("only-flagged").onchange = () => this.#arrange();
    this.#scroller.onscroll = () => {
      remember({ tableScroll: this.#scroller.scrollTop / this.#rowPx });
      this.#draw();
    };
    addEventListener("resize", () => this.#draw());
    this.#scroller.onkeydown = (event) => this.#navigate(event);
  }

  show(layers) {
    this.#layers = layers;
    this.#arrange(remembered().tableScroll);
  }

  mark(layer, scroll) {
    this.#chosen = layer;
    const position = this.#shown.indexOf(layer);
    if (scroll && position >= 0) {
      const { scrollTop, clientHeight } = this.#scroller;
      const top = position * this.#rowPx;
      this.#scroller.scrollTop = Math.max(Math.min(scrollTop, top), top + 2 * this.#rowPx - clientHeight);
    }
    this.#draw();
  }

  /** On a phone, a row has two lines for its name. */
  get #rowPx() {
    return parseFloat(getComputedStyle(this.#scroller).getPropertyValue("--row"));
  }

  #heading({ key, title, width, show, first }) {
    const sort = () => {
      this.#order = { key, direction: this.#order.key === key ? -this.#order.direction : first };
      this.#arrange();
    };
    const cell = element("th", { className: key }, element("button", { onclick: sort }, title));
    cell.classList.toggle("figure", Boolean(show));
    if (width) cell.style.width = `${width}px`;
    return cell;
  }

  #arrange(scrolledRows = 0) {
    const { key, direction } = this.#order;
    const words = byId("filter").value.toLowerCase().split(/\s+/);
    const onlyFlagged = byId("only-flagged").checked;
    remember({ order: this.#order, filter: byId("filter").value, onlyFlagged });
    const matches = (layer) => {
      const text = `${layer.name} ${layer.op} ${layer.precision}`.toLowerCase();
      return words.every((word) => text.includes(word)) && (!onlyFlagged || layer.findings.length > 0);
    };
    const { compare } = new Intl.Collator("en", { numeric: true });
    // What was not measured comes last in either direction.
    const order = (a, b) =>
      (a === null) - (b === null) || direction * (typeof a === "string" ? compare(a, b) : a - b);
    this.#shown = this.#layers.filter(matches).sort((a, b) => order(a[key], b[key]));

    const headings = byId("layers").tHead.rows[0].cells;
    COLUMNS.forEach((column, index) => {
      headings[index].ariaSort = column.key === key ? (direction > 0 ? "ascending" : "descending") : null;
    });
    const [shown, all] = [this.#shown, this.#layers].map((each) => each.length.toLocaleString("en"));
    fill(byId("count"), shown === all ? all : `${shown} of ${all}`);
    byId("no-match").hidden = this.#shown.length > 0;
    this.#firstInDom = null;
    this.#draw(); // It gives the table the height to scroll in.
    this.#scroller.scrollTop = scrolledRows * this.#rowPx;
    this.#draw();
  }

  #draw() {
    const step = ROWS_IN_DOM / 3;
    const wanted = step * (Math.floor(this.#scroller.scrollTop / this.#rowPx / step) - 1);
    const first = Math.max(0, Math.min(wanted, this.#shown.length - ROWS_IN_DOM));
    if (first !== this.#firstInDom || this.#rowPx !== this.#drawnRowPx) {
      [this.#firstInDom, this.#drawnRowPx] = [first, this.#rowPx];
      const layers = this.#shown.slice(first, first + ROWS_IN_DOM);
      this.#rows = new Map(layers.map((layer) => [layer, this.#row(layer)]));
      const below = this.#shown.length - first - layers.length;
      fill(byId("layers").tBodies[0], this.#spacer(first), [...this.#rows.values()], this.#spacer(below));
    }
    this.#rows.forEach((row, layer) => (row.ariaCurrent = layer === this.#chosen ? "true" : null));
  }

  #row(layer) {
    const cells = COLUMNS.map(({ key, show }) => {
      const value = layer[key];
      if (key === "name") return element("td", { className: key, title: value }, element("div", {}, breakable(value)));
      if (!show) return element("td", { className: key, title: value }, value);
      const isLow = key === "local" && value !== null && value < this.#threshold;
      return element("td", { className: `${key} figure ${isLow ? "low" : ""}` }, show(value));
    });
    const properties = { className: layer.findings[0]?.severity ?? "", onclick: () => this.#choose(layer) };
    const row = element("tr", properties, cells);
    row.dataset.layer = layer.name;
    return row;
  }

  #spacer(rows) {
    if (!rows) return null;
    const row = element("tr", { className: "spacer", ariaHidden: "true" }, element("td"));
    row.style.height = `${rows * this.#rowPx}px`;
    return row;
  }

  #navigate(event) {
    if (event.target !== this.#scroller) return;
    const at = this.#shown.indexOf(this.#chosen);
    const targets = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: this.#shown.length - 1, Enter: at };
    const layer = this.#shown[targets[event.key]];
    if (!layer) return;
    event.preventDefault();
    this.#choose(layer, { open: event.key === "Enter" });
  }
}
