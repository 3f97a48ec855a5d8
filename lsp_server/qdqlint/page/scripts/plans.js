// Size against quality: the plans to choose from, the chosen one, and the table of the last search.

function showPlans(run, report) {
  const { plans = [], search = null } = run ?? {};
  const hasPoints = plans.some((plan) => plan.isOnCurve && canPlot(plan, measureOf(run))) || search !== null;
  byId("plans-section").hidden = !hasPoints && plans.every((plan) => plan.isBest);
  if (byId("plans-section").hidden) return;

  const rows = new Map(plans.map((plan) => [plan, planRow(plan, measureOf(run), () => choose(plan))]));
  fill(byId("plans"), [...rows.values()]);
  fill(byId("plans-advice"), plans.length > 0 && "Choose a plan, in the chart or in the list, to see its edit. ≈ marks an estimate.");
  byId("plans").hidden = !plans.length;
  byId("curve-part").hidden = !hasPoints;
  const markOnCurve = hasPoints ? drawCurve(run, choose) : () => {};
  showSearch(run);

  function choose(plan) {
    remember({ plan: plan?.id });
    markOnCurve(plan);
    byId("plan").hidden = !plan;
    fill(byId("plan"), plan && planCard(plan, run, report));
    if (plan) rows.get(plan).control.checked = true;
    scrollWithin(byId("plans"), rows.get(plan ?? plans.find((each) => each.isBest)));
  }
  choose(plans.find((plan) => plan.id === remembered().plan));
}

function planRow(plan, measure, onchange) {
  const best = plan.isBest && element("span", { className: "label" }, "Best");
  return element(
    "label",
    { title: plan.title },
    element("input", { type: "radio", name: "plan", onchange }),
    element("span", { className: "figure" }, size(plan.bytes)),
    element("span", { className: `figure ${plan.isMeasured && !plan.obstacle ? "better" : ""}` }, qualityText(plan, measure)),
    element("span", { className: "title" }, best, plan.title),
  );
}

function showSearch(run) {
  if (!run.search) return fill(byId("search"));
  const { points, isEarlier } = run.search;
  const measures = run.kl === null ? [BY_SQNR] : [BY_KL, BY_SQNR];
  const row = (point) => [
    point.isChosen ? element("strong", {}, `${point.title} (${point.meetsGoal ? "chosen" : "nearest to the target"})`) : point.title,
    ...measures.map((measure) => qualityText(point, measure)),
    size(point.bytes),
  ];
  const headings = ["Change", ...(run.kl === null ? [] : ["Divergence"]), "Output", "Size"];
  const title = `The last search ran ${counted(points.length, "config")}${isEarlier ? ", starting from an earlier run" : ""}`;
  fill(byId("search"), folded("search", title, plainTable(headings, points.map(row)), !isEarlier));
}
