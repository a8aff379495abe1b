// <line-chart>: a uPlot canvas under a legend that reads out the latest values, or those under the pointer.

import * as format from "../format.js";
import { html, nothing, render } from "../html.js";
import { plotOptions } from "./plot-options.js";
import { smoothed } from "./smoothing.js";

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
  #hoveredStep = null;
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
    const data = uPlot.join(lines.flatMap((line) => tablesOf(line, view.smoothing, log)));
    const layout = JSON.stringify([
      title,
      log,
      document.documentElement.dataset.theme,
      lines.map((line) => [line.name, line.colour]),
    ]);
    if (layout === this.#layout) {
      this.#plot.setData(data);
    } else {
      const options = plotOptions({
        lines,
        log,
        formatValue,
        fromZero,
        stepRange: (_plot, _first, last) => view.range ?? [0, Math.max(last, 1)],
        onZoom: (range) => view.change({ range }),
        onHover: (step) => {
          this.#hoveredStep = step;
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
    const { title, lines, formatValue } = this.#model;
    const step = this.#hoveredStep;
    const entry = (line) => {
      const value = valueAt(line, step);
      const text = value == null ? "–" : formatValue(value);
      return html`<li class=${line.name ? "" : "unnamed"} .style=${`--colour: var(--series-${line.colour})`}>
        ${line.name} <b>${text}</b>
      </li>`;
    };
    render(
      html`
        <h3>${title}${step == null ? nothing : html`<span>step ${format.whole(step)}</span>`}</h3>
        <ul class="legend">
          ${lines.map(entry)}
        </ul>
      `,
      this.#caption,
    );
  }
}

function tablesOf({ steps, values, noisy }, smoothing, log) {
  const drawable = log ? values.map((value) => (value > 0 ? value : null)) : values;
  return [
    [steps, drawable],
    [steps, noisy ? smoothed(drawable, smoothing) : drawable],
  ];
}

/** The value nearest to `step`, or the last. A line has none beyond its end. */
function valueAt({ steps, values }, step) {
  if (step == null) return values.at(-1);
  if (step > steps.at(-1)) return null;
  const distances = steps.map((other) => Math.abs(other - step));
  return values[distances.indexOf(Math.min(...distances))];
}

customElements.define("line-chart", LineChart);
