// The link to VS Code, where the page is a panel. In a browser there is none.

const editor = typeof acquireVsCodeApi === "function" ? acquireVsCodeApi() : null;

function openPlace(place) {
  if (place) editor?.postMessage({ type: "open", path: place.path, line: place.line });
}

function placeLink(place) {
  if (!place) return null;
  const text = `${place.path.split(/[\\/]/).pop()}:${place.line}`;
  return editor
    ? element("button", { className: "link", title: place.path, onclick: () => openPlace(place) }, text)
    : element("span", { className: "quiet", title: place.path }, text);
}

/** The panel is loaded anew after each run and each time that it comes back into view. */
const remembered = () => editor?.getState?.() ?? {};
const remember = (changes) => editor?.setState?.({ ...remembered(), ...changes });
