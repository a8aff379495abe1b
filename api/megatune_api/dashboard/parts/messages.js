import { html, nothing, render } from "../html.js";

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

/** An error that floats over the page, so it is seen wherever the user is. Null takes it away. */
export function showProblem(message) {
  const dismiss = html`<button @click=${() => showProblem(null)}>Dismiss</button>`;
  render(message ? [notice("error", message), dismiss] : nothing, document.getElementById("problem"));
}
