// What all charts share: the theme's colours, the legend, and marks on the plot.

/** A canvas knows no CSS variables, so the browser resolves the colour on a probe. */
function colour(name, opacity = 1) {
  const probe = document.body.appendChild(element("span"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return Chart.helpers.color(resolved).alpha(opacity).rgbString();
}

function applyTheme() {
  Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, locale: "en" });
  Chart.defaults.color = colour("quiet");
  Chart.defaults.borderColor = colour("line", 0.7);
  Object.assign(Chart.defaults.font, { family: getComputedStyle(document.body).fontFamily, size: 11 });
  Chart.defaults.plugins.legend.display = false;
}

function onThemeChange(redraw) {
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  new MutationObserver(redraw).observe(document.body, { attributeFilter: ["class"] });
}

function drawChart(box, description, config) {
  // Chart.js holds on to a chart until it is destroyed, even one whose canvas has left the page.
  const canvas = element("canvas", { role: "img", ariaLabel: description });
  fill(box, canvas);
  Object.values(Chart.instances)
    .filter((chart) => !chart.canvas.isConnected)
    .forEach((chart) => chart.destroy());
  return new Chart(canvas, config);
}

/** Chart.js paints its own legend, which the keyboard cannot reach. This one is of buttons. */
function showLegend(box, chart) {
  const button = (dataset) => {
    const swatch = element("span", { className: `swatch ${dataset.pointStyle ?? ""}` });
    Object.assign(swatch.style, { borderColor: dataset.borderColor, backgroundColor: dataset.backgroundColor });
    const toggle = element("button", {}, swatch, dataset.label);
    const show = (isShown) => {
      dataset.hidden = !isShown;
      toggle.ariaPressed = isShown;
    };
    toggle.onclick = () => {
      show(dataset.hidden);
      remember({ series: { ...remembered().series, [dataset.label]: !dataset.hidden } });
      chart.update();
    };
    show(remembered().series?.[dataset.label] ?? !dataset.hidden);
    return toggle;
  };
  fill(box, chart.data.datasets.filter((dataset) => !dataset.isGuide).map(button));
  chart.update();
}

const axisTitle = (text) => ({ display: true, text, padding: 2 });

const pixelsOf = (scales, { x, y }) => [scales.x.getPixelForValue(x), scales.y.getPixelForValue(y)];

/** Returns a function that writes legibly over the data, `gap` right of a point, or on its other side if it must. */
function labelWriter(tint, weight = "normal") {
  const style = { fillStyle: colour(tint), strokeStyle: colour("card"), lineWidth: 4, lineJoin: "round" };
  const font = Chart.helpers.toFont({ ...Chart.defaults.font, weight }).string;
  return ({ ctx, chartArea }, text, x, y, gap) => {
    ctx.save();
    Object.assign(ctx, style, { font, textBaseline: "middle" });
    const end = x + gap + Math.sign(gap) * ctx.measureText(text).width;
    const offset = end > chartArea.left && end < chartArea.right ? gap : -gap;
    ctx.textAlign = offset > 0 ? "left" : "right";
    ctx.strokeText(text, x + offset, y);
    ctx.fillText(text, x + offset, y);
    ctx.restore();
  };
}

/** A plugin that writes the `text` of each of `labels` beside it, and draws a ring around each of `ringed()`. */
function callouts(labels, ringed) {
  const [write, strokeStyle] = [labelWriter("text", "bold"), colour("text")];
  return {
    id: "callouts",
    afterDatasetsDraw(chart) {
      const { ctx, scales } = chart;
      labels.forEach((label) => write(chart, label.text, ...pixelsOf(scales, label), label.gap));
      ctx.save();
      Object.assign(ctx, { strokeStyle, lineWidth: 1.5 });
      for (const point of ringed()) {
        ctx.beginPath();
        ctx.arc(...pixelsOf(scales, point), 10, 0, 2 * Math.PI);
        ctx.stroke();
      }
      ctx.restore();
    },
  };
}

/** A plugin that draws dashed lines across the plot at the `values()` of an axis, and shades between two. */
function marks(axis, values, { tint, label }) {
  const [stroke, shade, write] = [colour(tint), colour(tint, 0.1), labelWriter(tint)];
  const linesOf = ({ chartArea: area, scales }) =>
    values()
      .map((value) => scales[axis].getPixelForValue(value))
      .map((at) => (axis === "x" ? [at, area.top, at, area.bottom] : [area.left, at, area.right, at]));
  return {
    id: `marks-${axis}`,
    beforeDatasetsDraw(chart) {
      const [{ ctx, chartArea: area }, lines] = [chart, linesOf(chart)];
      ctx.save();
      ctx.beginPath();
      ctx.rect(area.left - 1, area.top - 1, area.width + 2, area.height + 2);
      ctx.clip();
      Object.assign(ctx, { strokeStyle: stroke, fillStyle: shade, lineWidth: 1 });
      if (lines.length === 2) {
        const [[left, top], [, , right, bottom]] = lines;
        ctx.fillRect(left, top, right - left, bottom - top);
      }
      ctx.setLineDash([4, 3]);
      for (const [x0, y0, x1, y1] of lines) {
        ctx.beginPath();
        ctx.moveTo(x0, y0);
        ctx.lineTo(x1, y1);
        ctx.stroke();
      }
      ctx.restore();
    },
    afterDatasetsDraw(chart) {
      const inView = linesOf(chart).filter(([x]) => label && x >= chart.chartArea.left && x <= chart.chartArea.right);
      inView.forEach(([x, y]) => write(chart, label(), x, axis === "x" ? y + 8 : y - 8, 6));
    },
  };
}
