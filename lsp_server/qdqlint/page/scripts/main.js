// Holds which conversion and which layer are chosen, and tells the parts of the page.

const report = JSON.parse(byId("data").textContent);
const table = new LayerTable(report.threshold, choose);
const state = { runIndex: 0, layer: null, markers: [] };

function choose(layer, { open = true } = {}) {
  state.layer = layer;
  state.markers.forEach((mark) => mark(layer));
  table.mark(layer);
  showLayer(layer, report.runs[state.runIndex]);
  remember({ run: state.runIndex, layer: layer.name });
  if (open) openPlace(layer.place);
}

/** On a narrow page the layer's details are far below the charts. */
function chooseAndReveal(layer) {
  choose(layer);
  if (getComputedStyle(byId("layer")).position !== "sticky") byId("layer").scrollIntoView({ block: "nearest" });
}

function showRun(runIndex, layerName) {
  state.runIndex = runIndex;
  const run = report.runs[runIndex];
  const layers = run?.layers ?? [];
  const layersByName = new Map(layers.map((layer) => [layer.name, layer]));
  const findings = report.findings.filter((finding) => (finding.run ?? runIndex) === runIndex);
  layers.forEach((layer, index) => Object.assign(layer, { index, findings: [] }));
  findings.forEach((finding) => layersByName.get(finding.layer)?.findings.push(finding));

  showSummary(report, run);
  showFindings(findings, layersByName, chooseAndReveal);
  showSteps(run?.steps);
  showLowerings(report.lowerings.filter((lowering) => (lowering.run ?? runIndex) === runIndex));
  document.querySelectorAll(".needs-run").forEach((part) => (part.hidden = !layers.length));
  if (!layers.length) return;

  applyTheme();
  state.markers = [showProfile(layers, report.threshold, chooseAndReveal), showImpact(layers, chooseAndReveal)];
  showImpactByOp(run);
  table.show(layers);
  showSearch(run);
  const worst = findings.map((finding) => layersByName.get(finding.layer)).find(Boolean);
  choose(layersByName.get(layerName) ?? worst ?? byImpact(layers)[0] ?? layers[0], { open: false });
}

function start({ run, layer }) {
  const runIndex = report.runs[run] ? run : (report.findings.find((finding) => finding.run !== null)?.run ?? 0);
  showScript(report, runIndex, (chosen) => showRun(chosen, state.layer?.name));
  showRun(runIndex, layer);
  onThemeChange(() => showRun(state.runIndex, state.layer?.name));
}

start(remembered());
