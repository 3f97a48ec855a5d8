// All that is known of the chosen layer.

const NOTICEABLE_DB = 1;

function showLayer(layer, run) {
  const figures = {
    Local: decibels(layer.local),
    Propagated: decibels(layer.propagated),
    Weight: decibels(layer.weight),
    Impact: percent(layer.impact),
  };
  const terms = Object.entries(figures).flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]);
  const fusion = layer.fused.length && `fused with ${layer.fused.join(", ")}`;
  const kind = [layer.op, fusion, layer.precision, layer.bytes && size(layer.bytes)];
  const findings = layer.findings.map((finding) =>
    findingItem(finding, findingCode(finding), !finding.cause && finding.message),
  );
  const tensors = element("div");
  fill(
    byId("layer"),
    element("div", { className: "bar" }, element("h2", { className: "name" }, breakable(layer.name)), layerLink(layer)),
    remark(kind.filter(Boolean).join(" · ")),
    element("dl", {}, terms),
    layer.before !== null && remark(`Before the edit, its local SQNR was ${decibels(layer.before)}.`),
    element("ul", {}, findings),
    tensors,
    element("h3", {}, "Candidates"),
    layer.candidates.length ? candidates(layer, run) : remark("No other qconfig was tried on this layer."),
  );
  if (layer.tensors.length) showTensors(tensors, layer.tensors);
}

function candidates(layer, run) {
  const against = (value, now) => {
    const isBetter = value !== null && now !== null && value >= now + NOTICEABLE_DB;
    return element("span", { className: isBetter ? "better" : "" }, decibels(value));
  };
  // A language model is judged by what it predicts.
  const ifKl = (cell) => (run.kl === null ? [] : [cell]);
  const divergence = (kl) => ifKl(kl === null ? MISSING : number(kl));
  const byKl = (a, b) => (a.kl === null || b.kl === null ? 0 : a.kl - b.kl);
  const bestFirst = [...layer.candidates].sort((a, b) => byKl(a, b) || b.output - a.output || b.local - a.local);
  const now = [decibels(layer.local), decibels(run.sqnr), ...divergence(run.kl), size(layer.bytes)];
  const rows = [
    [element("strong", {}, "As it is"), ...now],
    ...bestFirst.map(({ name, alsoChanges, local, output, kl, bytes }) => [
      [name, alsoChanges && remark("also changes ", breakable(alsoChanges))],
      against(local, layer.local),
      against(output, run.sqnr),
      ...divergence(kl),
      size(bytes),
    ]),
  ];
  return [
    Object.assign(plainTable(["Qconfig", "Local", "Output", ...ifKl("KL"), "Size"], rows), { id: "candidates" }),
    remark("A candidate's output is an estimate, as is its local figure in a large model. Only fixes are measured."),
  ];
}
