import { html, nothing } from "../html.js";

/** `kind` is "error" or "warning". With no `content`, nothing is shown. */
export const notice = (kind, content) =>
  content
    ? html`<div class="notice ${kind}" role=${kind === "error" ? "alert" : "status"}>${content}</div>`
    : nothing;

export const emptyState = (title, text, action) => html`
  <div class="card empty">
    <h2>${title}</h2>
    <p>${text}</p>
    ${action}
  </div>
`;
