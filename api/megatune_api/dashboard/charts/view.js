import { html } from "../html.js";

/** How a page's charts are looked at. They all share one smoothing and one range of steps. */
export class ChartView {
  smoothing = 0.6;
  log = false;
  range = null; // [first, last], or null for every step

  constructor({ redraw, refetch }) {
    this.change = (changes) => {
      Object.assign(this, changes);
      redraw();
      if ("range" in changes) refetch();
    };
  }

  controls(lastStep) {
    const [first, last] = this.range ?? [];
    const zoomFrom = ({ currentTarget: group }) => {
      const [from, to] = [...group.querySelectorAll("input")].map((input) => input.valueAsNumber);
      const range = [Math.max(Math.floor(from) || 0, 0), Math.min(Math.ceil(to) || lastStep, lastStep)];
      if (range[0] < range[1]) this.change({ range });
    };
    return html`
      <div class="chart-controls">
        <label>
          Smoothing
          <input
            type="range"
            min="0"
            max="0.99"
            step="0.01"
            .value=${this.smoothing}
            @input=${(event) => this.change({ smoothing: event.target.valueAsNumber })}
          />
        </label>
        <label>
          <input
            type="checkbox"
            .checked=${this.log}
            @change=${(event) => this.change({ log: event.target.checked })}
          />
          Log scale
        </label>
        <div role="group" aria-label="Zoom" title="Or drag across a chart" @change=${zoomFrom}>
          Steps
          <input type="number" min="0" aria-label="First step" placeholder="0" .value=${first ?? ""} />
          to
          <input type="number" min="1" aria-label="Last step" placeholder=${lastStep} .value=${last ?? ""} />
          <button ?disabled=${!this.range} @click=${() => this.change({ range: null })}>Reset zoom</button>
        </div>
      </div>
    `;
  }
}
