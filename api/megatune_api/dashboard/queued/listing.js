import { newest } from "../api.js";
import * as format from "../format.js";
import { options } from "../forms/controls.js";
import { html, live, nothing } from "../html.js";
import { emptyState } from "../parts/messages.js";
import { currentQuery, replaceQuery } from "../place.js";
import { STATUSES } from "./status.js";

const PAGE_SIZE = 25;
const LONGEST_SEARCH = 200;

/** A list of jobs, evaluations or exports. Its filters are kept in the address, and Back restores its length. */
export class Listing {
  items = [];
  #hasMore;
  #isFiltered;
  #filters;
  #page;
  #path;

  constructor(page, path) {
    this.#page = page;
    this.#path = path;
    const { search = "", status } = currentQuery();
    this.#filters = {
      search: search.slice(0, LONGEST_SEARCH),
      status: STATUSES.includes(status) ? status : "",
    };
    page.place.count ??= PAGE_SIZE;
  }

  async update() {
    const filters = Object.entries(this.#filters).filter(([, value]) => value.trim());
    const { items, hasMore } = await newest(this.#path, this.#page.place.count, Object.fromEntries(filters));
    this.items = items;
    this.#hasMore = hasMore;
    this.#isFiltered = filters.length > 0;
  }

  /** `table` draws the items, and `welcome` stands in while the project has none. */
  view({ noun, table, welcome, searchHint }) {
    if (!this.items.length && !this.#isFiltered) return welcome;
    const showMore = () => this.#showFirst(this.#page.place.count + PAGE_SIZE);
    const clear = html`<button @click=${() => this.#filter({ search: "", status: "" })}>Show all</button>`;
    return html`
      ${this.#controls(searchHint)}
      ${this.items.length ? html`<div class="card flush">${table(this.items)}</div>` : emptyState(`No ${noun} match`, "Try other filters.", clear)}
      ${this.#hasMore ? html`<button class="more" @click=${showMore}>Show older ${noun}</button>` : nothing}
    `;
  }

  #controls(searchHint) {
    const statuses = [["", "Any status"], ...STATUSES.map((status) => [status, format.sentence(status)])];
    const search = html`
      <input
        type="search"
        aria-label="Search"
        placeholder=${searchHint}
        maxlength=${LONGEST_SEARCH}
        .value=${live(this.#filters.search)}
        @input=${(event) => this.#filter({ search: event.target.value })}
      />
    `;
    return html`
      <div class="filters">
        ${searchHint ? search : nothing}
        <select aria-label="Status" @change=${(event) => this.#filter({ status: event.target.value })}>
          ${options(statuses, this.#filters.status)}
        </select>
      </div>
    `;
  }

  #filter(changes) {
    replaceQuery(Object.assign(this.#filters, changes));
    this.#showFirst(PAGE_SIZE);
  }

  #showFirst(count) {
    this.#page.place.count = count;
    this.#page.refresh();
  }
}
