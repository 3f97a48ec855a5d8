// Holds which conversion and which layer are chosen, and tells the parts of the page.

const report = JSON.parse(byId("data").textContent);
viewState.load(report.uri ?? report.script);
const table = new LayerTable(report.threshold, choose);
const state = { runIndex: 0, markers: [] };

function choose(layer, { open = true, scroll = true } = {}) {
  state.markers.forEach((mark) => mark(layer));
  table.mark(layer, scroll);
  showLayer(layer, report.runs[state.runIndex]);
  remember({ layer: layer.name });
  if (open) openPlace(layer.place, whereOf(layer));
}

/** The layer's details may be far below. In the editor, its line is what the click is for. */
function chooseAndReveal(layer) {
  choose(layer);
  if (!editor) byId("layer").scrollIntoView({ block: "nearest" });
}

function showRun(runIndex) {
  state.runIndex = runIndex;
  const run = report.runs[runIndex];
  const layers = run?.layers ?? [];
  const layersByName = new Map(layers.map((layer) => [layer.name, layer]));
  const findings = report.findings.filter((finding) => (finding.run ?? runIndex) === runIndex);
  const before = (index) => run.change?.local?.[index] ?? null;
  layers.forEach((layer, index) => Object.assign(layer, { index, runIndex, findings: [], before: before(index) }));
  findings.forEach((finding) => layersByName.get(finding.layer)?.findings.push(finding));

  applyTheme();
  showSummary(report, run);
  showChange(run?.change);
  showVerdict(run, findings.length > 0);
  showFindings(findings, layersByName, chooseAndReveal, run?.verdict.heading);
  showBestFix(run, report);
  showPlans(run, report);
  showSteps(run);
  showLowerings(report.lowerings.filter((lowering) => (lowering.run ?? runIndex) === runIndex));
  document.querySelectorAll(".needs-run").forEach((part) => (part.hidden = !layers.length));
  if (!layers.length) return;

  showImpactByOp(run);
  state.markers = [
    showImpact(layers, chooseAndReveal),
    showBlocks(run, chooseAndReveal),
    showProfile(layers, report.threshold, chooseAndReveal),
  ];
  const { layer, tableScroll } = remembered();
  table.show(layers);
  const worst = findings.map((finding) => layersByName.get(finding.layer)).find(Boolean);
  const first = layersByName.get(layer) ?? worst ?? byImpact(layers)[0] ?? layers[0];
  choose(first, { open: false, scroll: tableScroll === undefined });
}

function chooseRun(runIndex) {
  remember({ run: runIndex, zoom: null, tableScroll: undefined });
  showRun(runIndex);
}

function start() {
  report.runs.forEach((run, index) => (run.index = index));
  const { run } = remembered();
  const runIndex = report.runs[run] ? run : (report.findings.find((finding) => finding.run !== null)?.run ?? 0);
  showScript(report, runIndex, chooseRun);
  showStale(report);
  showFailure(report);
  showRun(runIndex);
  keepScrollPosition();
  onThemeChange(() => showRun(state.runIndex));
}

start();
