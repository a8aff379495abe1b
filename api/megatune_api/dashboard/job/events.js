import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";

export const eventsCard = (events, showMore) =>
  card(
    "Events",
    html`
      <ol class="events" tabindex="0" aria-label="Events, newest first">
        ${events.items.map(
          (event) => html`
            <li class=${event.level}>
              <time title=${format.moment(event.created_at)}>${format.clock(event.created_at)}</time>
              <span>${event.message}</span>
            </li>
          `,
        )}
      </ol>
      ${events.hasMore ? html`<button class="more" @click=${showMore}>Show older events</button>` : nothing}
    `,
  );
