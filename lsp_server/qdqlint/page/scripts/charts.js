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

const pixelsOf = ({ scales }, { x, y }) => [scales.x.getPixelForValue(x), scales.y.getPixelForValue(y)];

/** A plugin that draws a ring around each of `points()` that `isRinged`, and the `text` of each beside it. */
function callouts(points) {
  const tint = colour("text");
  return {
    id: "callouts",
    afterDatasetsDraw(chart) {
      const { ctx, chartArea: area } = chart;
      ctx.save();
      Object.assign(ctx, { strokeStyle: tint, fillStyle: tint, lineWidth: 1.5, textBaseline: "middle" });
      ctx.font = Chart.helpers.toFont({ ...Chart.defaults.font, weight: "bold" }).string;
      for (const point of points().filter(Boolean)) {
        const [x, y] = pixelsOf(chart, point);
        const isOnTheLeft = x < (area.left + area.right) / 2;
        ctx.textAlign = isOnTheLeft ? "left" : "right";
        ctx.fillText(point.text ?? "", x + (isOnTheLeft ? 14 : -14), y);
        ctx.beginPath();
        if (point.isRinged) ctx.arc(x, y, 10, 0, 2 * Math.PI);
        ctx.stroke();
      }
      ctx.restore();
    },
  };
}

const axisTitle = (text) => ({ display: true, text, padding: 2 });

/** A plugin that draws dashed lines across the plot at the `values()` of an axis, and shades between two. */
function marks(axis, values, { tint, label = () => "" }) {
  const [stroke, shade] = [colour(tint), colour(tint, 0.1)];
  return {
    id: `marks-${axis}`,
    beforeDatasetsDraw({ ctx, chartArea: area, scales }) {
      const pixels = values().map((value) => scales[axis].getPixelForValue(value));
      const ends = (pixel) =>
        axis === "x" ? [pixel, area.top, pixel, area.bottom] : [area.left, pixel, area.right, pixel];
      ctx.save();
      ctx.beginPath();
      ctx.rect(area.left - 1, area.top - 1, area.width + 2, area.height + 2);
      ctx.clip();
      if (pixels.length === 2) {
        const [[left, top], [, , right, bottom]] = pixels.map(ends);
        ctx.fillStyle = shade;
        ctx.fillRect(left, top, right - left, bottom - top);
      }
      Object.assign(ctx, { strokeStyle: stroke, fillStyle: stroke, lineWidth: 1, textAlign: "left" });
      ctx.font = Chart.helpers.toFont(Chart.defaults.font).string;
      ctx.setLineDash([4, 3]);
      for (const [x0, y0, x1, y1] of pixels.map(ends)) {
        ctx.beginPath();
        ctx.moveTo(x0, y0);
        ctx.lineTo(x1, y1);
        ctx.stroke();
        const text = label();
        const fits = x0 + 6 + ctx.measureText(text).width < area.right;
        ctx.textAlign = fits ? "left" : "right";
        ctx.fillText(text, fits ? x0 + 6 : x0 - 6, axis === "x" ? y0 + 12 : y0 - 5);
      }
      ctx.restore();
    },
  };
}
