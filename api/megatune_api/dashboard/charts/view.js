import * as format from "../format.js";
import { html, live, nothing } from "../html.js";

const STEP = /^\d{0,9}$/;

/** How a page's charts are looked at. They all share one smoothing and one range of steps. */
export class ChartView {
  smoothing = 0.6;
  log = false;
  range = null; // `{ first, last }`, or null for every step. With no `last` it follows a running job
  lastStep = 0; // of the longest curve
  #typed = { first: "", last: "" };
  #mistake = null;
  #redraw;
  #refetch;

  constructor({ redraw, refetch }) {
    this.#redraw = redraw;
    this.#refetch = refetch;
  }

  /** The steps at the two ends of the horizontal axis. */
  get ends() {
    const { first = 0, last = Infinity } = this.range ?? {};
    return [first, Math.max(Math.min(last, this.lastStep), first + 1)];
  }

  /** With no steps, it shows them all again. */
  zoomTo(first, last) {
    this.#typed = { first: String(first || ""), last: String(last < this.lastStep ? last : "") };
    this.#zoomAsTyped();
  }

  #zoomAsTyped() {
    const texts = [this.#typed.first, this.#typed.last].map((text) => text.replace(/[\s,]/g, ""));
    const [first = 0, last] = texts.map((text) => (text ? Number(text) : undefined));
    if (!texts.every((text) => STEP.test(text)))
      this.#mistake = "A step is a whole number of up to 9 digits.";
    else if (first > this.lastStep)
      this.#mistake = `There are only ${format.counted(this.lastStep, "step")} so far.`;
    else if (first >= last) this.#mistake = "The first step must come before the last.";
    else {
      this.#mistake = null;
      this.range = first || last ? { first, last } : null;
    }
    this.#redraw();
    this.#refetch();
  }

  #change(changes) {
    Object.assign(this, changes);
    this.#redraw();
  }

  controls() {
    const bound = (end, label, placeholder) => html`
      <input
        class="step"
        inputmode="numeric"
        autocomplete="off"
        aria-label=${label}
        placeholder=${placeholder}
        .value=${live(this.#typed[end])}
        @input=${(event) => (this.#typed[end] = event.target.value)}
        @change=${() => this.#zoomAsTyped()}
      />
    `;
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
            @input=${(event) => this.#change({ smoothing: event.target.valueAsNumber })}
          />
        </label>
        <label>
          <input
            type="checkbox"
            .checked=${this.log}
            @change=${(event) => this.#change({ log: event.target.checked })}
          />
          Log scale
        </label>
        <div role="group" aria-label="Zoom" title="Or drag across a chart">
          Steps ${bound("first", "First step", 0)} to ${bound("last", "Last step", this.lastStep)}
          <button ?disabled=${!this.range && !this.#mistake} @click=${() => this.zoomTo()}>Reset zoom</button>
        </div>
        ${this.#mistake ? html`<p class="mistake" role="alert">${this.#mistake}</p>` : nothing}
      </div>
    `;
  }
}
