// One visit to one page. Whatever it starts ends when the user leaves.

import { ApiError } from "./api.js";
import { html, nothing, render } from "./html.js";
import { emptyState, showProblem } from "./parts/messages.js";
import { currentPlace } from "./place.js";

const SHORTEST_PAUSE_MS = 1000;
const PAUSE_FACTOR = 4; // times as long as the last update took, so that a slow service is asked less often

export class Page {
  place = currentPlace();
  #open = true;
  #shown = false;
  #root = document.createElement("div");
  #wake = () => {};
  #stale = false;

  constructor(container) {
    this.#root.className = "page";
    container.replaceChildren(this.#root);
    render(html`<p class="loading">Loading…</p>`, this.#root);
  }

  get isOpen() {
    return this.#open;
  }

  show(title, content) {
    if (!this.#open) return;
    document.title = `${title} · MegaTune`;
    render(content, this.#root);
    if (!this.#shown) scrollTo(0, this.place.scroll);
    this.#shown = true;
  }

  /** Go to another page, unless the user has done so meanwhile. */
  leaveFor(address) {
    if (this.#open) location.hash = address;
  }

  /** Run `update` now and then again and again, through outages, for as long as the page is open. */
  async poll(update, { once = false } = {}) {
    while (this.#open) {
      const started = performance.now();
      this.#stale = false;
      try {
        if (!document.hidden || once) await update();
        this.#showOutage(null);
        if (once) return;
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

  /** Makes `act`, which turns something that the user asks for into an event handler that shows its outcome. */
  actor(draw) {
    return (work) => async (event) => {
      showProblem(null);
      try {
        await work(event);
      } catch (error) {
        showProblem(error.message);
      }
      draw();
      this.refresh();
    };
  }

  close() {
    if (this.#open && this.#shown) this.place.scroll = scrollY;
    this.#showOutage(null);
    showProblem(null);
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
