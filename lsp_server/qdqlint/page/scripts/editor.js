// The link to VS Code, where the page is a panel. In a browser there is none.

const editor = typeof acquireVsCodeApi === "function" ? acquireVsCodeApi() : null;

/** `where` tells the editor how to find the line again: `{run, layer}`, or `{ran}` in the text that ran. */
function openPlace(place, where) {
  if (place || where.layer) editor?.postMessage({ type: "open", ...place, ...where });
}

const whereOf = (layer) => ({ run: layer.runIndex, layer: layer.name });

function placeLink(place, where = {}) {
  if (!place) return null;
  const text = `${place.path.split(/[\\/]/).pop()}:${place.line}`;
  if (!editor) return element("span", { className: "quiet", title: place.path }, text);
  return element("button", { className: "link", title: place.path, onclick: () => openPlace(place, where) }, text);
}

function layerLink(layer) {
  if (!(editor && layer.isInOutline)) return placeLink(layer.place, whereOf(layer));
  return element("button", { className: "link", onclick: () => openPlace(layer.place, whereOf(layer)) }, "Outline");
}

/** A double click asks once. */
function requestButton(className, text, message) {
  const onclick = ({ detail: clicks }) => clicks < 2 && editor.postMessage(message);
  return element("button", { className: `button ${className}`, onclick }, text);
}

const analyzeButton = () => editor && requestButton("analyze", "Analyze again", { type: "analyze" });
