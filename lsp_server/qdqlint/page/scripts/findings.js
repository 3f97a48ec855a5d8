// The findings of one conversion, worst first, each with its cause.

const FIRST_FINDINGS = 2;
const MORE_FINDINGS = 100;

/** `heading` is the verdict's, which a finding does not repeat. */
function showFindings(findings, layersByName, choose, heading) {
  const most = remembered().findings ?? FIRST_FINDINGS;
  const items = findings.slice(0, most).map((finding) => {
    const layer = layersByName.get(finding.layer);
    const message = layer
      ? element("button", { className: "message", onclick: () => choose(layer) }, finding.message)
      : element("span", { className: "message" }, finding.message);
    const title = element("span", {}, findingCode(finding), finding.message !== heading && message);
    const link = finding.isAtLayer ? layerLink(layer) : placeLink(finding.place, finding.ran ? { ran: finding.ran } : {});
    return findingItem(finding, element("div", { className: "bar" }, title, link));
  });
  fill(byId("findings"), items);

  const rest = findings.length - most;
  const more = rest > MORE_FINDINGS ? `Show ${MORE_FINDINGS} more of ${rest}` : `Show ${rest} more`;
  Object.assign(byId("more-findings"), {
    hidden: findings.length <= FIRST_FINDINGS,
    textContent: rest > 0 ? more : "Show fewer",
    onclick: () => {
      remember({ findings: rest > 0 ? most + MORE_FINDINGS : FIRST_FINDINGS });
      showFindings(findings, layersByName, choose, heading);
    },
  });
}

const findingCode = ({ severity, code }) => element("span", { className: "code" }, `${severity}[${code}]`);

function findingItem(finding, ...heading) {
  const cause = finding.cause && remark(`Cause: ${finding.cause}`);
  return element("li", { className: `finding ${finding.severity}` }, ...heading, cause);
}
