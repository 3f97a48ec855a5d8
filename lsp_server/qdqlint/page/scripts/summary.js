// The head and the foot of the page: the script, the conversion that is shown, and the notes on it.

function showScript(report, runIndex, chooseRun) {
  const folder = report.folder && `${report.folder}/`;
  document.title = `${folder}${report.name} · qdqlint`;
  byId("script").title = report.script;
  fill(byId("script"), element("span", { className: "quiet" }, folder), element("wbr"), report.name);

  const picker = byId("runs");
  fill(picker, report.runs.map((run) => element("option", {}, `${run.name} · ${run.headline[0]}`)));
  Object.assign(picker, { hidden: report.runs.length < 2, selectedIndex: runIndex });
  picker.onchange = () => chooseRun(picker.selectedIndex);
}

function showSummary(report, run) {
  const conditions = [run?.name, run?.flow, run?.inputs, report.measuredAt && moment(report.measuredAt)];
  const running = report.isRunning && "the script is still running";
  fill(byId("conditions"), [...conditions, running, `qdqlint\u00a0${report.version}`].filter(Boolean).join(" · "));

  const [breakdown, notes] = [run?.breakdown ?? [], run?.state === "measured" ? run.notes : []];
  const detail = ([label, text]) => element("li", {}, element("span", { className: "quiet" }, `${label}: `), text);
  fill(byId("breakdown"), breakdown.map(detail));
  fill(byId("notes"), notes.map((note) => element("li", {}, withCode(note))));
  byId("notes-section").hidden = !breakdown.length && !notes.length;
}
