// Local and propagated SQNR of every layer, in the order in which the model runs them.

const DOT_PX = 5;

/** The modules that hold every layer, which tell no two of them apart. */
function sharedPrefix(names) {
  const prefixes = [...names[0].matchAll(/\./g)].map(({ index }) => names[0].slice(0, index + 1));
  return prefixes.findLast((prefix) => names.every((name) => name.startsWith(prefix))) ?? "";
}

/** Returns a function that marks the chosen layer. */
function showProfile(layers, threshold, choose) {
  let chosen = [];
  const zoom = new Zoom(layers.length, () => chosen[0]);
  const last = layers.length - 1;
  const shared = sharedPrefix(layers.map((layer) => layer.name)).length;
  const isDense = ({ scales: { x }, width }) => DOT_PX * (x ? x.max - x.min : last) > width;

  // An exact layer has no SQNR to speak of, and at 140 dB it would flatten the rest.
  const isDrawn = (value) => value !== null && value < EXACT_DB;
  const series = (label, key, tint, among = layers) => ({
    label,
    data: among.filter((layer) => isDrawn(layer[key])).map((layer) => ({ x: layer.index, y: layer[key] })),
    borderColor: colour(tint),
    backgroundColor: colour(tint),
    borderWidth: ({ chart }) => (isDense(chart) ? 1 : 1.5),
    pointRadius: ({ chart }) => (isDense(chart) ? 0 : 2),
  });
  const flagged = layers.filter((layer) => ["error", "warning"].includes(layer.findings[0]?.severity));
  const datasets = [
    { ...series("With a warning", "local", "warning", flagged), showLine: false, pointRadius: 4 },
    series("Local", "local", "accent"),
    series("Propagated", "propagated", "second"),
    { ...series("Local, before the edit", "before", "earlier"), borderDash: [3, 3], pointRadius: 0 },
    series("Weight", "weight", "good"),
  ].filter((dataset) => dataset.data.length);
  const weights = datasets.find((dataset) => dataset.label === "Weight");
  if (weights) weights.hidden = datasets.length > 1;

  const layerOf = ([item]) => layers[item.parsed.x];
  const chart = drawChart(byId("profile"), "SQNR of each layer. The table of layers has the same figures.", {
    type: "line",
    data: { datasets },
    plugins: [
      marks("y", () => [threshold], { tint: "warning", label: () => `threshold ${decibels(threshold)}` }),
      marks("x", () => chosen, { tint: "text", label: () => shortened(layers[chosen[0]].name, 40) }),
    ],
    options: {
      parsing: false,
      interaction: { mode: "nearest", axis: "xy", intersect: false },
      onClick: (_, [hit]) => hit && choose(layers[datasets[hit.datasetIndex].data[hit.index].x]),
      scales: {
        x: {
          type: "linear",
          min: -0.5,
          max: last + 0.5,
          grid: { display: false },
          ticks: {
            precision: 0,
            includeBounds: false,
            maxRotation: 0,
            autoSkipPadding: 14,
            callback: (index) => (layers[index] ? shortened(layers[index].name.slice(shared), 22) : null),
          },
        },
        y: { suggestedMin: threshold - 2, suggestedMax: threshold + 5, title: axisTitle("SQNR (dB)") },
      },
      plugins: {
        tooltip: {
          displayColors: false,
          filter: (_, position) => position === 0,
          callbacks: {
            title: (items) => (items.length ? shortened(layerOf(items).name, 80) : ""),
            label: (item) => {
              const { local, propagated, impact } = layerOf([item]);
              return `local ${decibels(local)}, propagated ${decibels(propagated)}, impact ${percent(impact)}`;
            },
          },
        },
        zoom: zoom.options,
      },
    },
  });
  showLegend(byId("profile-legend"), chart);
  zoom.attach(chart);
  return (layer) => {
    chosen = [layer.index];
    chart.draw();
  };
}
