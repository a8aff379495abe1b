// <line-chart>: a uPlot canvas under a legend that reads out the latest values, or those under the pointer.
// A value that was measured at an earlier step than the legend's says so.

import * as format from "../format.js";
import { html, nothing, render } from "../html.js";
import { colourStyle } from "../parts/colours.js";
import { readingAt } from "./lines.js";
import { plotOptions } from "./plot-options.js";
import { scaleFor } from "./scales.js";

/** `lines` come from `lineOf`, and `view` is the page's `ChartView`. Only a `main` chart takes the log scale. */
export const lineChart = ({ title, format: formatValue, fromZero, lines, view, main = false }) => html`
  <line-chart
    class=${main ? "main" : ""}
    role="figure"
    aria-label=${title}
    .model=${{ title, formatValue, fromZero, lines, view, log: main && view.log }}
  ></line-chart>
`;

class LineChart extends HTMLElement {
  #model;
  #plot;
  #layout;
  #pointedAt = null; // on the axis of steps
  #caption = document.createElement("header");
  #canvas = Object.assign(document.createElement("div"), { className: "canvas" });
  #resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size));
  #repaint = () => this.#draw();

  set model(model) {
    this.#model = model;
    if (this.isConnected) this.#draw();
  }

  connectedCallback() {
    this.replaceChildren(this.#caption, this.#canvas);
    this.#resizing.observe(this.#canvas);
    addEventListener("themechange", this.#repaint);
    this.#draw();
  }

  disconnectedCallback() {
    this.#resizing.disconnect();
    removeEventListener("themechange", this.#repaint);
    this.#plot?.destroy();
    this.#plot = this.#layout = undefined;
  }

  get #size() {
    return { width: this.#canvas.clientWidth, height: this.#canvas.clientHeight };
  }

  #draw() {
    const { title, lines, log, formatValue, fromZero, view } = this.#model;
    const tables = lines.flatMap((line) => [line.measured, line.trend]);
    const data = uPlot.join(tables.map(({ steps, values }) => [steps, values]));
    const scale = scaleFor(lines, { log, fromZero });
    const layout = JSON.stringify([
      title,
      scale.name,
      document.documentElement.dataset.theme,
      lines.map((line) => [line.name, line.colour]),
    ]);
    if (layout === this.#layout) {
      this.#plot.setData(data);
    } else {
      const options = plotOptions({
        lines,
        scale,
        formatValue,
        stepRange: () => view.ends,
        onZoom: (first, last) => view.zoomTo(first, last),
        onHover: (position) => {
          this.#pointedAt = position;
          this.#showCaption();
        },
      });
      this.#plot?.destroy();
      this.#plot = new uPlot({ ...options, ...this.#size }, data, this.#canvas);
      this.#layout = layout;
    }
    this.#showCaption();
  }

  #showCaption() {
    const { title, lines, formatValue, view } = this.#model;
    const step = nearestStep(lines, this.#pointedAt ?? view.ends[1]);
    const entry = (line) => {
      const [measuredAt = step, value] = readingAt(line, step) ?? [];
      const text = value == null ? "–" : formatValue(value);
      const earlier = measuredAt !== step && html`<small>at ${stepName(measuredAt)}</small>`;
      return html`<li class=${line.name ? "" : "unnamed"} .style=${colourStyle(line.colour)}>
        ${line.name} <b>${text}</b> ${earlier || nothing}
      </li>`;
    };
    render(
      html`
        <h3>${title}</h3>
        <small .style=${`min-width: ${stepName(view.lastStep).length}ch`}
          >${step == null ? nothing : stepName(step)}</small
        >
        <ul class="legend">
          ${lines.map(entry)}
        </ul>
      `,
      this.#caption,
    );
  }
}

const stepName = (step) => `step ${format.whole(step)}`;

/** Of the steps at which any line was measured. */
function nearestStep(lines, position) {
  const steps = lines.flatMap((line) => line.measured.steps);
  const isNearer = (step, than) => Math.abs(step - position) < Math.abs(than - position);
  return steps.reduce((nearest, step) => (isNearer(step, nearest) ? step : nearest), steps[0]);
}

customElements.define("line-chart", LineChart);
