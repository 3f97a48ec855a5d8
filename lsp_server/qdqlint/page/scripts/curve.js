// The chart of size against quality: the plans, the model as it is and as it was, and the last search.

/** A language model is judged by its KL divergence, where lower is better. */
const BY_SQNR = { key: "sqnr", title: "Output SQNR (dB)", scale: "linear", sign: 1, text: decibels };
const BY_KL = {
  key: "kl",
  title: "KL divergence (lower is better)",
  scale: "logarithmic",
  sign: -1,
  text: (value) => (value === null ? MISSING : `KL ${number(value)}`),
};

const measureOf = (run) => (run.kl === null ? BY_SQNR : BY_KL);

/** Only a plan can be an estimate. */
function qualityText(point, measure) {
  const isEstimate = point.isMeasured === false && point[measure.key] !== null;
  return `${isEstimate ? "≈ " : ""}${measure.text(point[measure.key])}`;
}

/** The points that no smaller or equally small one beats, by size. */
function frontier(points, measure) {
  const quality = (point) => measure.sign * point[measure.key];
  const bySize = [...points].sort((a, b) => a.bytes - b.bytes || quality(b) - quality(a));
  return bySize.filter((point, index) => bySize.slice(0, index).every((each) => quality(each) < quality(point)));
}

/** An exact output has no place on either scale. */
const canPlot = (point, { key }) => point[key] !== null && (key === "kl" ? point.kl > 0 : point.sqnr < EXACT_DB);

/** Returns a function that marks the chosen plan. */
function drawCurve(run, choose) {
  const measure = measureOf(run);
  const plotted = (points) => points.filter((point) => point && canPlot(point, measure));
  const [plans, tried] = [run.plans, run.search?.points ?? []].map(plotted);
  const now = plotted([{ title: "The script as it ran", bytes: run.bytes, sqnr: run.sqnr, kl: run.kl }]);
  const before = plotted([run.change?.point && { title: "Before your last edit", ...run.change.point }]);
  const unit = sizeUnit(Math.max(run.bytes, ...plans.map((plan) => plan.bytes)));
  const position = (point) => ({ x: point.bytes / unit.bytes, y: point[measure.key], point });
  const series = (label, among, tint, style) => ({
    label,
    data: among.map(position),
    borderColor: colour(tint),
    backgroundColor: colour(tint),
    borderWidth: 2,
    pointRadius: 4.5,
    pointHoverRadius: 6.5,
    ...style,
  });
  const line = { showLine: true, borderWidth: 1.5, borderColor: colour("accent", 0.35), pointRadius: 0, pointHoverRadius: 0 };
  const datasets = [
    series("Now", now, "warning", { pointStyle: "rectRot", pointRadius: 6 }),
    series("Before", before, "earlier", { pointStyle: "rect", pointRadius: 5 }),
    series("Measured", plans.filter((plan) => plan.isMeasured), "good"),
    series("Estimated", plans.filter((plan) => !plan.isMeasured), "accent", { backgroundColor: colour("card") }),
    series("Tried by the last search", tried, "second", { pointRadius: 2.5 }),
    series("Best for its size", frontier([...now, ...plans], measure), "accent", { ...line, isGuide: true }),
  ].filter((dataset) => dataset.data.length);

  let chosen = null;
  const target = run.search?.target[measure.key] ?? null;
  const best = plans.find((plan) => plan.isBest);
  const nearestPlan = (event) => {
    const distance = (plan) => Math.hypot(...pixelsOf(chart, position(plan)).map((pixel, axis) => pixel - [event.x, event.y][axis]));
    return plans.reduce((nearest, plan) => (distance(plan) < distance(nearest) ? plan : nearest));
  };
  const chart = drawChart(byId("curve"), `${measure.title} against size. The list of plans has the same figures.`, {
    type: "scatter",
    data: { datasets },
    plugins: [
      marks("y", () => (target === null ? [] : [target]), { tint: "good", label: () => `target ${measure.text(target)}` }),
      callouts(() => [best && { ...position(best), text: "Best fix" }, chosen && { ...position(chosen), isRinged: true }]),
    ],
    options: {
      layout: { padding: { top: 8, right: 8 } },
      interaction: { mode: "nearest", intersect: false },
      onClick: (event) => plans.length && choose(nearestPlan(event)),
      scales: {
        x: { grace: "6%", title: axisTitle(`Packed size (${unit.name})`), ticks: { maxTicksLimit: 8 } },
        y: { ...qualityAxis(measure, datasets.flatMap(({ data }) => data.map(({ y }) => y)).concat(target ?? [])), title: axisTitle(measure.title) },
      },
      plugins: {
        tooltip: {
          displayColors: false,
          filter: (_, index) => index === 0,
          callbacks: {
            title: ([item]) => item?.raw.point.title.match(/.{1,44}(\s|$)|\S{44}/g),
            label: ({ raw: { point } }) => `${qualityText(point, measure)}, ${size(point.bytes)}`,
          },
        },
      },
    },
  });
  showLegend(byId("curve-legend"), chart);
  return (plan) => {
    chosen = plans.includes(plan) ? plan : null;
    chart.draw();
  };
}

/** Chart.js gives a logarithmic axis no margin, and a tick for every digit. */
function qualityAxis({ scale }, values) {
  const [least, greatest] = [Math.min(...values), Math.max(...values)];
  if (scale === "linear") return { type: scale, suggestedMin: least - 1, suggestedMax: greatest + 1, ticks: { maxTicksLimit: 7 } };
  const digits = greatest > 1000 * least ? /^1e/ : /^[125]e/;
  const thinOut = (axis) => {
    const round = axis.ticks.filter(({ value }) => digits.test(Number(value.toPrecision(3)).toExponential()));
    if (round.length > 2) axis.ticks = round;
  };
  return { type: scale, min: least / 1.5, max: greatest * 1.5, afterBuildTicks: thinOut, ticks: { callback: number } };
}
