// Builds the DOM. Strings become text nodes, so no name from the model is ever parsed as HTML.

const byId = (id) => document.getElementById(id);

/** `properties` are those of the DOM node. Children that are null or false are left out. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, ...children);
  return node;
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
}

const remark = (...children) => element("p", { className: "quiet" }, ...children);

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
