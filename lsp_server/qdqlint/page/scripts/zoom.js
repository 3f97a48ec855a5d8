// Zooms the chart of layers: by a drag, and by buttons for the keyboard and for touch.

const FEWEST_ZOOMED = 4;

class Zoom {
  #chart;
  #count;
  #centre;
  #range;

  /** `centre()` is the index of the layer to zoom in on, if that is in view. */
  constructor(count, centre) {
    this.#count = count;
    this.#centre = centre;
  }

  /** For Chart.js's zoom plugin. */
  get options() {
    const drag = { enabled: true, threshold: 8, backgroundColor: colour("accent", 0.2) };
    const onZoomComplete = ({ chart: { scales } }) => this.#show(scales.x.min, scales.x.max - scales.x.min);
    return { zoom: { mode: "x", drag, onZoomComplete } };
  }

  attach(chart) {
    this.#chart = chart;
    byId("zoom-in").onclick = () => this.#scale(0.5);
    byId("zoom-out").onclick = () => this.#scale(2);
    byId("pan-left").onclick = () => this.#pan(-0.5);
    byId("pan-right").onclick = () => this.#pan(0.5);
    byId("reset-zoom").onclick = () => this.#show(0, Infinity);
    this.#show(...(remembered().zoom ?? [0, Infinity]));
  }

  #scale(factor) {
    const [start, width] = this.#range;
    const centre = this.#centre();
    const middle = centre >= start && centre <= start + width ? centre : start + width / 2;
    this.#show(middle - (factor * width) / 2, factor * width);
  }

  #pan(fraction) {
    const [start, width] = this.#range;
    this.#show(start + fraction * width, width);
  }

  #show(wantedStart, wantedWidth) {
    const width = Math.min(Math.max(wantedWidth, FEWEST_ZOOMED), this.#count);
    const lastStart = this.#count - 0.5 - width;
    const start = Math.max(-0.5, Math.min(wantedStart, lastStart));
    const isWhole = width === this.#count;
    this.#range = [start, width];
    remember({ zoom: isWhole ? null : this.#range });
    Object.assign(this.#chart.options.scales.x, { min: start, max: start + width });
    this.#chart.update();

    // A disabled button would lose the keyboard's focus.
    const isSpent = {
      "zoom-in": width <= FEWEST_ZOOMED,
      "zoom-out": isWhole,
      "reset-zoom": isWhole,
      "pan-left": start === -0.5,
      "pan-right": start === lastStart,
    };
    Object.entries(isSpent).forEach(([id, spent]) => (byId(id).ariaDisabled = spent));
  }
}
