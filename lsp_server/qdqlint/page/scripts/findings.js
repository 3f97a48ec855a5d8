// The findings of one conversion, worst first, each with its cause.

const FIRST_FINDINGS = 2;
const MORE_FINDINGS = 100;

/** At first only the worst are shown, and no hints. `heading` is the verdict's, which a finding does not repeat. */
function showFindings(findings, layersByName, choose, heading) {
  const fewest = findings.slice(0, FIRST_FINDINGS).filter((finding) => finding.severity !== "hint").length;
  const most = fewest + (remembered().moreFindings ?? 0);
  const item = (finding) => findingRow(finding, layersByName.get(finding.layer), choose, heading);
  fill(byId("findings"), findings.slice(0, most).map(item));

  const rest = findings.length - most;
  const noun = findings[most]?.severity === "hint" ? "hint" : "more finding";
  const more = rest > MORE_FINDINGS ? `Show ${MORE_FINDINGS} of ${counted(rest, noun)}` : `Show ${counted(rest, noun)}`;
  Object.assign(byId("more-findings"), {
    hidden: findings.length === fewest,
    textContent: rest > 0 ? more : "Show fewer",
    onclick: () => {
      remember({ moreFindings: rest > 0 ? most - fewest + MORE_FINDINGS : 0 });
      showFindings(findings, layersByName, choose, heading);
    },
  });
}

function findingRow(finding, layer, choose, heading) {
  const { message, place, ran, isAtLayer } = finding;
  const text = layer
    ? element("button", { className: "message", onclick: () => choose(layer) }, breakable(message))
    : element("span", { className: "message" }, breakable(message));
  const link = isAtLayer ? layerLink(layer) : placeLink(place, ran ? { ran } : {});
  const title = element("div", { className: "bar" }, findingCode(finding), link);
  return findingItem(finding, title, message !== heading && text);
}

const findingCode = ({ severity, code }) => element("span", { className: "code" }, `${severity}[${code}]`);

function findingItem(finding, ...heading) {
  const cause = finding.cause && remark("Cause: ", withCode(finding.cause));
  return element("li", { className: `finding ${finding.severity}` }, ...heading, cause);
}
