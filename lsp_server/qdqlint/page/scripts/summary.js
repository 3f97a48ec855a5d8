// The head of the page: the script, the conversion that is shown, and whether the results still hold.

function showScript(report, runIndex, chooseRun) {
  document.title = `${report.name} · qdqlint`;
  Object.assign(byId("script"), { textContent: report.name, title: report.script });

  const picker = byId("runs");
  fill(picker, report.runs.map((run) => element("option", {}, `${run.name} · ${run.headline[0]}`)));
  Object.assign(picker, { hidden: report.runs.length < 2, selectedIndex: runIndex });
  picker.onchange = () => chooseRun(picker.selectedIndex);

  byId("stale").hidden = !report.stale;
  fill(byId("stale"), element("strong", {}, "Stale: "), `${report.stale}. Analyze the script again.`);
}

function showSummary(report, run) {
  const format = { dateStyle: "medium", timeStyle: "short" };
  const when = report.measuredAt && new Date(1000 * report.measuredAt).toLocaleString(undefined, format);
  const conditions = [run?.name, run?.flow, run?.inputs, when, `qdqlint ${report.version}`];
  const items = (texts = []) => texts.map((text) => element("li", {}, text));
  fill(byId("headline"), items(run?.headline));
  byId("headline").className = run?.state ?? "";
  const detail = ([label, text]) => element("li", {}, element("span", { className: "quiet" }, `${label}: `), text);
  fill(byId("breakdown"), (run?.breakdown ?? []).map(detail));
  fill(byId("conditions"), conditions.filter(Boolean).join(" · "));
  fill(byId("notes"), items(run?.notes));
}
