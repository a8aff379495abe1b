import * as format from "../format.js";
import { html } from "../html.js";
import { colourStyle } from "./colours.js";

/** A bar that shows how `total` bytes divide into `sizes`, which are by name. */
export function breakdown(title, total, sizes) {
  const parts = Object.entries(sizes)
    .filter(([, size]) => size > 0)
    .map(([name, size], index) => ({ name, size, colour: colourStyle(index) }));
  return html`
    <div class="tier">
      <h3>${title}<span>${format.bytes(total)}</span></h3>
      <div class="stack" aria-hidden="true">
        ${parts.map(({ size, colour }) => html`<span .style=${`${colour}; flex-grow: ${size}`}></span>`)}
      </div>
      <ul class="legend">
        ${parts.map(
          ({ name, size, colour }) =>
            html`<li .style=${colour}>${format.sentence(name)} <b>${format.bytes(size)}</b></li>`,
        )}
      </ul>
    </div>
  `;
}
