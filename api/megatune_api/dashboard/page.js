// One visit to one page. Whatever it starts ends when the user leaves.

import { ApiError } from "./api.js";
import { html, nothing, render } from "./html.js";
import { emptyState } from "./parts/messages.js";

const SHORTEST_PAUSE_MS = 1000;
const PAUSE_FACTOR = 4; // times as long as the last update took, so that a slow service is asked less often

export class Page {
  #open = true;
  #root = document.createElement("div");
  #wake = () => {};
  #stale = false;

  constructor(container) {
    this.#root.className = "page";
    container.replaceChildren(this.#root);
    render(html`<p class="loading">Loading…</p>`, this.#root);
  }

  show(title, content) {
    if (!this.#open) return;
    document.title = `${title} · MegaTune`;
    render(content, this.#root);
  }

  /** Run `update` now and then again and again, through outages, for as long as the page is open. */
  async poll(update) {
    while (this.#open) {
      const started = performance.now();
      this.#stale = false;
      try {
        if (!document.hidden) await update();
        this.#showOutage(null);
      } catch (error) {
        if (error instanceof ApiError && error.isTransient) this.#showOutage(error);
        else return this.#fail(error);
      }
      if (!this.#stale) await this.#pause(PAUSE_FACTOR * (performance.now() - started));
    }
  }

  /** Have `poll` update at once. */
  refresh() {
    this.#stale = true;
    this.#wake();
  }

  close() {
    this.#showOutage(null);
    this.#open = false;
  }

  #pause(ms) {
    return new Promise((resolve) => {
      this.#wake = resolve;
      setTimeout(resolve, Math.max(ms, SHORTEST_PAUSE_MS));
    });
  }

  #showOutage(error) {
    if (!this.#open) return;
    const banner = error && html`<p class="outage">${error.message} Trying again…</p>`;
    render(banner ?? nothing, document.getElementById("connection"));
  }

  #fail(error) {
    const title = error.status === 404 ? "Not found" : "Something went wrong";
    this.show(title, emptyState(title, error.message, html`<a class="button" href="#/">All jobs</a>`));
    if (!(error instanceof ApiError)) throw error;
  }
}
