import { getText, newest } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";
import { fromItsEnd } from "../parts/replies.js";
import { isActive } from "./status.js";

const EVENTS_AT_A_TIME = 50;

/** The events and the log of the job, evaluation or export at `path`. */
export class Activity {
  #path;
  #act;
  #events;
  #eventCount = EVENTS_AT_A_TIME;
  #log;
  #isLogOpen = false;
  #fetchedFor;

  constructor(path, act) {
    this.#path = path;
    this.#act = act;
  }

  async update(item) {
    const state = [item.status, item.finished_at, this.#eventCount, this.#isLogOpen].join();
    if (!isActive(item) && state === this.#fetchedFor) return;
    [this.#events, this.#log] = await Promise.all([
      newest(`${this.#path}/events`, this.#eventCount, { type: "message" }),
      this.#isLogOpen ? getText(`${this.#path}/log`) : null,
    ]);
    this.#fetchedFor = state;
  }

  card() {
    const showMore = this.#act(() => (this.#eventCount += EVENTS_AT_A_TIME));
    const toggleLog = this.#act((event) => (this.#isLogOpen = event.target.open));
    const log = this.#log
      ? fromItsEnd(html`<pre>${this.#log}</pre>`)
      : html`<p class="muted">${this.#log === "" ? "Nothing was printed." : "Loading…"}</p>`;
    return card(
      "Events",
      html`
        <ol class="events" tabindex="0" aria-label="Events, newest first">
          ${this.#events.items.map(eventRow)}
        </ol>
        ${this.#events.hasMore ? html`<button class="more" @click=${showMore}>Show older events</button>` : nothing}
        <details class="log" @toggle=${toggleLog}>
          <summary>Log</summary>
          ${log}
        </details>
      `,
    );
  }
}

const eventRow = (event) => html`
  <li class=${event.level}>
    <time title=${format.moment(event.created_at)}>${format.clock(event.created_at)}</time>
    <span>${event.message}</span>
  </li>
`;
