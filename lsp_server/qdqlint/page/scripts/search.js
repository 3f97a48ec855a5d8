// Every config that the last search for a fix ran: the size of its weights against the quality of its output.

/** How a search is plotted. A language model is judged by its KL divergence, where lower is better. */
const BY_SQNR = {
  heading: "Output",
  title: "Output SQNR (dB)",
  scale: "linear",
  sign: 1,
  of: (point) => point.sqnr_db,
  text: (value) => decibels(value),
};
const BY_KL = {
  heading: "KL",
  title: "KL divergence (nats)",
  scale: "logarithmic",
  sign: -1,
  of: (point) => point.kl_divergence,
  text: (value) => number(value),
};

function showSearch(run) {
  if (!run.search) {
    const command = element("code", {}, "qdqlint report SCRIPT --target-sqnr DB");
    const advice = " to see what each gain in SQNR costs in size. It searches only if the output is under DB.";
    fill(byId("search"), remark("No search has run. Run a fix, or ", command, advice));
    return;
  }
  const { points, target, isEarlier } = run.search;
  const measure = run.search.loss === "kl" ? BY_KL : BY_SQNR;
  const box = element("div", { className: "chart tall" });
  const headings = ["Change", measure.heading, "Size"];
  const row = (point) => [
    element(point.chosen ? "strong" : "span", {}, changeOf(point), point.chosen && ` (${verdictOf(point)})`),
    element("span", { className: point.meets_goal ? "better" : "" }, measure.text(measure.of(point))),
    size(point.weight_bytes),
  ];
  fill(
    byId("search"),
    remark(
      "Each point is a real run. The choice also weighs compute left in float, and the length of the edit.",
      isEarlier && " The search started from an earlier run of the script.",
    ),
    box,
    plainTable(headings, points.filter((point) => point.chosen || !point.change).map(row)),
    element(
      "details",
      {},
      element("summary", { className: "link" }, `All ${counted(points.length, "config")}`),
      plainTable(headings, points.map(row)),
    ),
  );
  const now = { change: "The script as it last ran", weight_bytes: run.bytes, sqnr_db: run.sqnr, kl_divergence: run.kl };
  drawSearch(box, measure, points, target, isEarlier && measure.of(now) !== null ? [now] : []);
}

const changeOf = (point) => point.change || "No change";
const verdictOf = (point) => (point.meets_goal ? "chosen" : "nearest to the target");

/** The points that no smaller or equally small one beats, by size. */
function frontier(points, measure) {
  const quality = (point) => measure.sign * measure.of(point);
  const bySize = [...points].sort((a, b) => a.weight_bytes - b.weight_bytes || quality(b) - quality(a));
  return bySize.filter((point, index) => bySize.slice(0, index).every((each) => quality(each) < quality(point)));
}

function drawSearch(box, measure, points, target, now) {
  const unit = sizeUnit(Math.max(...points.map((point) => point.weight_bytes)));
  const series = (label, among, tint, style) => ({
    label,
    data: among.map((point) => ({ x: point.weight_bytes / unit.bytes, y: measure.of(point), point })),
    borderColor: colour(tint),
    backgroundColor: colour(tint),
    pointRadius: 4,
    pointHoverRadius: 7,
    ...style,
  });
  const [chosen, others] = [true, false].map((flag) => points.filter((point) => point.chosen === flag));
  const datasets = [
    series("Now", now, "text", { pointStyle: "crossRot", pointRadius: 8, borderWidth: 2 }),
    series(chosen[0]?.meets_goal ? "Chosen" : "Nearest", chosen, "good", { pointRadius: 6 }),
    series("Start", others.filter((point) => !point.change), "warning", { pointStyle: "rect", pointRadius: 6 }),
    series("Tried", others.filter((point) => point.change), "accent"),
    series("Best for its size", frontier(points, measure), "second", {
      showLine: true,
      stepped: "before",
      borderWidth: 1,
      pointRadius: 0,
      pointHoverRadius: 0,
      pointStyle: "line",
    }),
  ].filter((dataset) => dataset.data.length);
  const targets = target === null ? [] : [target];
  drawChart(box, `${measure.title} against size. The table below has the same figures.`, {
    type: "scatter",
    data: { datasets },
    plugins: [marks("y", () => targets, { tint: "good", label: () => `target ${measure.text(target)}` })],
    options: {
      interaction: { mode: "nearest", intersect: false },
      scales: {
        x: { grace: "10%", title: axisTitle(`Weights (${unit.name})`), ticks: { maxTicksLimit: 8 } },
        y: {
          type: measure.scale,
          grace: "10%",
          suggestedMin: targets[0],
          suggestedMax: targets[0],
          title: axisTitle(measure.title),
        },
      },
      plugins: {
        tooltip: {
          displayColors: false,
          filter: (_, position) => position === 0,
          callbacks: {
            title: ([item]) => changeOf(item.raw.point).match(/.{1,60}(\s|$)|\S{60}/g),
            label: ({ raw: { point } }) => `${measure.text(measure.of(point))}, ${size(point.weight_bytes)}`,
          },
        },
      },
    },
  });
}
