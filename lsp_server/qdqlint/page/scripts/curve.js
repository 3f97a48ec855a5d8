// The chart of size against quality: the plans, the model as it is and as it was, and the last search.

/** A language model is judged by its KL divergence, where lower is better. */
const BY_SQNR = { key: "sqnr", title: "Output SQNR (dB)", scale: "linear", sign: 1, text: decibels };
const BY_KL = {
  key: "kl",
  title: "KL (lower is better)",
  scale: "logarithmic",
  sign: -1,
  text: (value) => (value === null ? MISSING : `KL ${number(value)}`),
};

const measureOf = (run) => (run.kl === null ? BY_SQNR : BY_KL);

const tagOf = (plan) => (plan.isBest ? "Best fix" : plan.hasRepairs && "With repairs");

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
  const unit = sizeUnit(Math.max(run.bytes, ...run.plans.map((plan) => plan.bytes)));
  const position = (point) => ({ x: point.bytes / unit.bytes, y: point[measure.key], point });
  const plans = run.plans.filter((plan) => canPlot(plan, measure));
  const datasets = curveSeries(run, measure, position);
  const targets = [run.search?.target[measure.key] ?? []].flat();
  const qualities = [...datasets.flatMap(({ data }) => data.map(({ y }) => y)), ...targets];

  let chosen = [];
  // Repairs lie off the curve, where its left is the free side.
  const labelOf = (plan) => ({ ...position(plan), text: tagOf(plan), gap: plan.isBest ? 14 : -14 });
  const chooseNearest = ({ x, y }, _, { scales }) => {
    const distance = (plan) => {
      const [planX, planY] = pixelsOf(scales, position(plan));
      return Math.hypot(planX - x, planY - y);
    };
    if (plans.length) choose(plans.reduce((nearest, plan) => (distance(plan) < distance(nearest) ? plan : nearest)));
  };
  const chart = drawChart(byId("curve"), `${measure.title} against size. The list of plans has the same figures.`, {
    type: "scatter",
    data: { datasets },
    plugins: [
      marks("y", () => targets, { tint: "good", label: () => `target ${measure.text(targets[0])}` }),
      callouts(plans.filter(tagOf).map(labelOf), () => chosen.map(position)),
    ],
    options: {
      interaction: { mode: "nearest", intersect: false },
      onClick: chooseNearest,
      scales: {
        x: { grace: "2%", title: axisTitle(`Packed size (${unit.name})`), ticks: { maxTicksLimit: 12 } },
        y: { ...qualityAxis(measure, qualities), title: axisTitle(measure.title) },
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
    chosen = plans.filter((each) => each === plan);
    chart.draw();
  };
}

function curveSeries({ plans, search, change, bytes, sqnr, kl }, measure, position) {
  const plotted = (points) => points.filter((point) => canPlot(point, measure));
  const series = (label, points, tint, style) => ({
    label,
    data: plotted(points).map(position),
    borderColor: colour(tint),
    backgroundColor: colour(tint),
    borderWidth: 2,
    pointRadius: 4.5,
    pointHoverRadius: 6.5,
    ...style,
  });
  const now = { title: "The script as it ran", bytes, sqnr, kl };
  const before = change?.point ? [{ title: "Before the edit", ...change.point }] : [];
  const configs = plans.filter((plan) => !plan.hasRepairs);
  const line = { showLine: true, borderColor: colour("accent", 0.3), pointRadius: 0, pointHoverRadius: 0 };
  return [
    series("Now", [now], "warning", { pointStyle: "rectRot", pointRadius: 6 }),
    series("Before", before, "earlier", { pointStyle: "rect", pointRadius: 5 }),
    series("Measured", plans.filter((plan) => plan.isMeasured), "good"),
    series("Estimated", plans.filter((plan) => !plan.isMeasured), "accent", { backgroundColor: colour("card") }),
    series("Tried by the last search", search?.points ?? [], "second", { pointRadius: 2.5 }),
    series("Best for its size", frontier(plotted([now, ...configs]), measure), "accent", { ...line, isGuide: true }),
  ].filter((dataset) => dataset.data.length);
}

/** Chart.js gives a logarithmic axis no margin, and a tick for every digit. */
function qualityAxis({ scale: type }, values) {
  const [least, greatest] = [Math.min(...values), Math.max(...values)];
  if (type === "linear") return { type, suggestedMin: least - 1, suggestedMax: greatest + 1 };
  const digits = greatest > 1000 * least ? /^1e/ : /^[125]e/;
  const thinOut = (axis) => {
    const round = axis.ticks.filter(({ value }) => digits.test(Number(value.toPrecision(3)).toExponential()));
    if (round.length > 2) axis.ticks = round;
  };
  return { type, min: least / 1.5, max: greatest * 1.5, afterBuildTicks: thinOut, ticks: { callback: number } };
}
