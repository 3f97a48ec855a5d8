// Size against quality: the plans to choose from, the chosen one, and the table of the last search.

function showPlans(run, report) {
  const { plans = [], search = null } = run ?? {};
  const hasPoints = plans.some((plan) => plan.isOnCurve && canPlot(plan, measureOf(run))) || search !== null;
  byId("plans-section").hidden = !hasPoints && plans.every((plan) => plan.isBest);
  if (byId("plans-section").hidden) return;

  const rows = new Map(plans.map((plan) => [plan, planRow(plan, measureOf(run), () => choose(plan))]));
  fill(byId("plans"), [...rows.values()]);
  byId("plans").hidden = byId("plans-advice").hidden = !plans.length;
  byId("curve-part").hidden = !hasPoints;
  const markOnCurve = hasPoints ? drawCurve(run, choose) : () => {};
  showSearch(run);

  function choose(plan) {
    remember({ plan: plan?.id });
    markOnCurve(plan);
    byId("plan").hidden = !plan;
    fill(byId("plan"), plan && planCard("Chosen plan", plan, run, report));
    if (plan) rows.get(plan).control.checked = true;
    scrollWithin(byId("plans"), rows.get(plan ?? plans.find((each) => each.isBest)));
  }
  choose(plans.find((plan) => plan.id === remembered().plan));
}

function planRow(plan, measure, onchange) {
  const tag = tagOf(plan) && element("span", { className: "label" }, tagOf(plan));
  const tone = plan.isMeasured && !plan.obstacle ? "better" : "";
  return element(
    "label",
    {},
    element("input", { type: "radio", name: "plan", onchange }),
    element("span", { className: "figure" }, size(plan.bytes)),
    element("span", { className: `figure ${tone}` }, qualityText(plan, measure)),
    element("span", { className: "title" }, tag, plan.title),
  );
}

function showSearch(run) {
  if (!run.search) return fill(byId("search"));
  const { points, isEarlier } = run.search;
  const measures = run.kl === null ? [BY_SQNR] : [BY_KL, BY_SQNR];
  const outcome = (point) => (point.meetsGoal ? "chosen" : "nearest to the target");
  const row = (point) => [
    point.isChosen ? element("strong", {}, `${point.title} (${outcome(point)})`) : point.title,
    ...measures.map((measure) => qualityText(point, measure)),
    size(point.bytes),
  ];
  const headings = ["Change", ...(run.kl === null ? [] : ["Divergence"]), "Output", "Size"];
  const start = isEarlier ? ", starting from an earlier run" : "";
  const title = `The last search ran ${counted(points.length, "config")}${start}`;
  fill(byId("search"), folded("search", title, plainTable(headings, points.map(row)), !isEarlier));
}
