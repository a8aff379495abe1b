import { html } from "../html.js";

/** A titled panel. `aside` sits opposite the title. */
export const card = (title, content, aside) => html`
  <section class="card" aria-label=${title}>
    <header>
      <h2>${title}</h2>
      ${aside}
    </header>
    ${content}
  </section>
`;

/** Names beside their values. A name with no value is left out. */
export const facts = (values) => html`
  <dl class="facts">
    ${Object.entries(values)
      .filter(([, value]) => value != null)
      .map(
        ([name, value]) =>
          html`<dt>${name}</dt>
            <dd>${value}</dd>`,
      )}
  </dl>
`;

/** A row of headline figures. */
export const figures = (values) => html`
  <dl class="figures">
    ${Object.entries(values).map(
      ([name, value]) =>
        html`<div>
          <dt>${name}</dt>
          <dd>${value ?? "–"}</dd>
        </div>`,
    )}
  </dl>
`;
