// What the reader has chosen, sorted and scrolled to. The page is loaded anew after each run, and starts from this.

/** A sandboxed frame has no storage, and there the view lasts until the next load. */
function browserStorage() {
  try {
    const storage = sessionStorage;
    return {
      getState: () => JSON.parse(storage.getItem("qdqlint")),
      setState: (state) => storage.setItem("qdqlint", JSON.stringify(state)),
    };
  } catch (error) {
    if (error.name !== "SecurityError") throw error;
    return null;
  }
}

const viewStorage = editor ?? browserStorage();

/** One panel shows the reports of several scripts in turn, so each has its own view. */
const viewState = {
  script: null,
  values: {},

  load(script) {
    Object.assign(this, { script, values: viewStorage?.getState?.()?.views?.[script] ?? {} });
    remember({});
  },
};

const remembered = () => viewState.values;

function remember(changes) {
  const { script, values } = viewState;
  const views = { ...viewStorage?.getState?.()?.views, [script]: Object.assign(values, changes) };
  viewStorage?.setState?.({ script, views });
}

/** A part that opens on a click, and stays as it was left. */
function folded(key, title, children, isOpen = false) {
  const onclick = () => remember({ open: { ...remembered().open, [key]: !details.open } });
  const summary = element("summary", { onclick }, title);
  const details = element("details", { open: remembered().open?.[key] ?? isOpen }, summary, children);
  return details;
}

/** The position is kept relative to a section, since banners and fixes above it come and go. */
function keepScrollPosition() {
  history.scrollRestoration = "manual";
  const top = (section) => section.getBoundingClientRect().top;
  // The first one in view may be gone, as the plans are from a stale page. Then the next one counts.
  const anchor = remembered().anchors?.find(({ id }) => byId(id)?.offsetHeight);
  if (anchor) scrollBy(0, top(byId(anchor.id)) - anchor.offset);

  addEventListener("scroll", () => {
    const sections = [...document.querySelectorAll("section, aside")];
    // Not one of which only the end is in view: the reader is at the next, and others may come between them.
    const below = sections.filter((section) => scrollY > 0 && section.getBoundingClientRect().bottom > innerHeight / 4);
    remember({ anchors: below.map((section) => ({ id: section.id, offset: top(section) })) });
  });
}
