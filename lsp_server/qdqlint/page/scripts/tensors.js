// The quantized tensors of a layer: each one's float histogram and channel ranges, under its quantization range.

const FULL_SCALE = 32767;

function showTensors(box, tensors, shown = mostHarmful(tensors)) {
  const inputs = tensors.filter((tensor) => tensor.role === "input");
  const tabs = tensors.map((tensor) => {
    const ordinal = inputs.length > 1 && inputs.includes(tensor) ? ` ${inputs.indexOf(tensor) + 1}` : "";
    const choose = () => {
      showTensors(box, tensors, tensor);
      box.querySelector('[aria-pressed="true"]').focus();
    };
    const share = element("span", { className: "quiet" }, ` ${percent(tensor.localShare)}`);
    const title = "With its share of the layer's local error";
    return element("button", { ariaPressed: tensor === shown, title, onclick: choose }, tensor.role + ordinal, share);
  });
  const [counts, bounds] = [shown.histogram, shown.channelRanges].map(unpacked);
  const [histogram, channels] = ["histogram", "channels"].map((id) => element("div", { id, className: "chart" }));
  const grouping = shown.channelsPerGroup > 1 ? `, in groups of ${shown.channelsPerGroup}` : "";
  fill(
    box,
    element("h3", {}, "Float values"),
    element("div", { className: "tabs" }, tabs),
    remark(describeTensor(shown)),
    counts.length ? histogram : remark("There is no histogram of this tensor."),
    bounds.length > 0 && [element("h3", {}, `Range of each channel${grouping}`), channels],
  );
  if (counts.length) drawHistogram(histogram, shown, counts);
  if (bounds.length) drawChannels(channels, shown, bounds);
}

function mostHarmful(tensors) {
  const key = tensors.some((tensor) => tensor.impactShare) ? "impactShare" : "localShare";
  return tensors.reduce((worst, tensor) => (tensor[key] > worst[key] ? tensor : worst));
}

function unpacked(base64) {
  const view = new DataView(Uint8Array.from(atob(base64), (char) => char.charCodeAt(0)).buffer);
  return Array.from({ length: view.byteLength / 2 }, (_, index) => view.getInt16(2 * index, true));
}

function describeTensor({ producer, format, low, high, range, step, clipped, mask }) {
  const values = low === null || high === null ? "are not all finite" : `span ${number(low)} to ${number(high)}`;
  return [
    `The values${producer ? ` from ${producer}` : ""} ${values}.`,
    range
      ? `Shaded: ${format} covers ${number(range[0])} to ${number(range[1])} in steps of ${number(step)}.`
      : `With ${format} there is no single range to draw.`,
    clipped > 0 && `${percent(clipped)} of the values are clipped.`,
    mask !== null && `The mask value ${mask} is drawn as 0.`,
  ].filter(Boolean).join(" ");
}

function valueAxis({ low, high, range }) {
  const [least, greatest] = [Math.min(low, range?.[0] ?? low), Math.max(high, range?.[1] ?? high)];
  const margin = 0.03 * (greatest - least || Math.abs(least) || 1);
  const ticks = { includeBounds: false, maxRotation: 0, maxTicksLimit: 8, callback: number };
  return { type: "linear", min: least - margin, max: greatest + margin, offset: false, ticks };
}

const rangeMarks = (axis, { range }) => marks(axis, () => range ?? [], { tint: "good" });

/** Bars that reach beyond the quantization range by more than rounding does stand out. */
function clippingColours({ range, step }, spans) {
  const [inside, outside] = [colour("accent"), colour("error")];
  const isClipped = ([from, to]) => range && (from < range[0] - step || to > range[1] + step);
  return spans.map((span) => (isClipped(span) ? outside : inside));
}

function barOptions(scales, callbacks) {
  return {
    scales,
    interaction: { mode: "nearest", axis: "x", intersect: false },
    datasets: { bar: { categoryPercentage: 1, barPercentage: 0.9, minBarLength: 1, borderSkipped: false } },
    plugins: { tooltip: { displayColors: false, callbacks } },
  };
}

function drawHistogram(box, tensor, counts) {
  const width = (tensor.high - tensor.low) / counts.length;
  const total = counts.reduce((sum, count) => sum + count);
  const bins = counts.map((count, bin) => ({ x: tensor.low + (bin + 0.5) * width, y: count || null }));
  const data = width ? bins : bins.slice(0, 1);
  const isPowerOfTen = (count) => count >= 1 && Number.isInteger(Math.log10(count));
  const scales = {
    x: { ...valueAxis(tensor), grid: { display: false } },
    y: {
      type: "logarithmic",
      min: 0.5,
      title: axisTitle("Count in a sample"),
      afterBuildTicks: (axis) => (axis.ticks = axis.ticks.filter(({ value }) => isPowerOfTen(value))),
      ticks: { callback: number },
    },
  };
  const dataset = { data, backgroundColor: clippingColours(tensor, data.map(({ x }) => [x, x])) };
  drawChart(box, "Histogram of the float values, with the quantization range", {
    type: "bar",
    data: { datasets: [width ? dataset : { ...dataset, barThickness: 8 }] },
    plugins: [rangeMarks("x", tensor)],
    options: barOptions(scales, {
      title: ([{ raw }]) => `${number(raw.x - width / 2)} to ${number(raw.x + width / 2)}`,
      label: ({ raw }) => `${percent(raw.y / total)} of ${counted(total, "sampled value")}`,
    }),
  });
}

function drawChannels(box, tensor, bounds) {
  const unit = Math.max(-tensor.low, tensor.high) / FULL_SCALE;
  const spans = Array.from({ length: bounds.length / 2 }, (_, group) =>
    bounds.slice(2 * group, 2 * group + 2).map((bound) => bound * unit),
  );
  const firsts = spans.map((_, group) => group * tensor.channelsPerGroup);
  const name = (first) => {
    const last = Math.min(first + tensor.channelsPerGroup, tensor.channels) - 1;
    return last > first ? `Channels ${first}–${last}` : `Channel ${first}`;
  };
  const scales = {
    x: { grid: { display: false }, ticks: { maxRotation: 0, maxTicksLimit: 8 } },
    y: { ...valueAxis(tensor), title: axisTitle("Value") },
  };
  drawChart(box, "The least and the greatest float value of each channel", {
    type: "bar",
    data: { labels: firsts, datasets: [{ data: spans, backgroundColor: clippingColours(tensor, spans) }] },
    plugins: [rangeMarks("y", tensor)],
    options: barOptions(scales, {
      title: ([{ dataIndex }]) => name(firsts[dataIndex]),
      label: ({ raw }) => raw.map(number).join(" to "),
    }),
  });
}
