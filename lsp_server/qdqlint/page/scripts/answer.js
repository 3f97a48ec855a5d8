// What the page leads with: what is wrong with the conversion, and the best fix.

function showVerdict(run, hasFindings) {
  byId("verdict-section").hidden = !run && !hasFindings;
  fill(byId("verdict"), run ? verdictOf(run) : element("h2", {}, "Findings"));
  fill(byId("headline"), run?.headline.map((text) => element("li", {}, text)));
  byId("headline").className = run?.state ?? "";
}

/** Where the output has no figure, the notes say why. */
function verdictOf({ verdict: { tone, heading, detail }, state, notes }) {
  const reasons = state === "measured" ? [] : notes;
  return [verdictHeading(tone, heading), [detail, ...reasons].map((text) => element("p", {}, withCode(text)))];
}

function showBestFix(run, report) {
  const best = run?.plans.find((plan) => plan.isBest);
  const isWanted = run && run.verdict.tone !== "good" && !report.stale;
  byId("best-fix").hidden = !best && !isWanted;
  fill(byId("best-fix"), best ? planCard("Best fix", best, run, report) : isWanted && withoutFix(run));
}

function withoutFix({ plans }) {
  const advice = plans.length
    ? "No edit is clearly worth making. The plans below show what another size would give."
    : "qdqlint has no edit for this. The findings say where to look.";
  return [element("h2", {}, "No fix to offer"), remark(advice)];
}
