// Builds the DOM. Strings become text nodes, so no name from the model is ever parsed as HTML.

const byId = (id) => document.getElementById(id);

/** `properties` are those of the DOM node. Children that are null or false are left out. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, ...children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

const remark = (...children) => element("p", { className: "quiet" }, ...children);

/** Lets names and code wrap after a dot or an opening bracket, but no figure at its decimal point. */
function breakable(text) {
  const parts = text.split(/(?<=\(|[^\d]\.)|(?<=\.)(?!\d)/);
  return parts.flatMap((part, index) => [index > 0 && element("wbr"), part]);
}

/** One of our own sentences, in which backticks mark code. */
const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));

/** Unlike `scrollIntoView`, it leaves the page where it is. */
function scrollWithin(box, child) {
  if (!child) return;
  const [outer, inner] = [box, child].map((node) => node.getBoundingClientRect());
  box.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

/** The first `textColumns` columns are text, and the others figures. A cell is a string or a node. */
function plainTable(headings, rows, textColumns = 1) {
  const cells = (tag, values) =>
    values.map((value, column) => element(tag, { className: column < textColumns ? "" : "figure" }, value));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, cells("th", headings))),
    element("tbody", {}, rows.map((row) => element("tr", {}, cells("td", row)))),
  );
}
