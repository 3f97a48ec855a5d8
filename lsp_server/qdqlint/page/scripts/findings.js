// The findings of one conversion, worst first, each with its cause.

const FIRST_FINDINGS = 4;
const MORE_FINDINGS = 100;

function showFindings(findings, layersByName, choose, most = FIRST_FINDINGS) {
  const items = findings.slice(0, most).map((finding) => {
    const layer = layersByName.get(finding.layer);
    const message = layer
      ? element("button", { className: "message", onclick: () => choose(layer) }, finding.message)
      : element("span", { className: "message" }, finding.message);
    const heading = element("span", {}, findingCode(finding), message);
    return findingItem(finding, element("div", { className: "bar" }, heading, placeLink(finding.place)));
  });
  fill(byId("findings"), items.length ? items : element("li", { className: "quiet" }, "None."));

  const rest = findings.length - most;
  Object.assign(byId("more-findings"), {
    hidden: rest <= 0,
    textContent: rest > MORE_FINDINGS ? `Show ${MORE_FINDINGS} more of ${rest}` : `Show ${rest} more`,
    onclick: () => showFindings(findings, layersByName, choose, most + MORE_FINDINGS),
  });
}

const findingCode = ({ severity, code }) => element("span", { className: "code" }, `${severity}[${code}]`);

function findingItem(finding, ...heading) {
  const cause = finding.cause && remark(`Cause: ${finding.cause}`);
  return element("li", { className: `finding ${finding.severity}` }, ...heading, cause);
}
