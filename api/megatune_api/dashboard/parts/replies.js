// Prompts and a model's replies, as samples and evaluations show them.

import { html, nothing } from "../html.js";
import { stringify } from "../json.js";

/** A box that opens scrolled to the end of its text, where a prompt has its question and a log its last words. */
export const fromItsEnd = (content) => html`<div class="from-its-end" tabindex="0">${content}</div>`;

export const exchange = (prompt, replies, heading = nothing) => html`
  <article class="exchange">
    ${heading} ${fromItsEnd(html`<p class="prompt">${prompt}</p>`)}
    <div class="side-by-side">${replies}</div>
  </article>
`;

export const reply = ({ title, note, kind = "" }, content) => html`
  <div class="reply ${kind}">
    <h3>${title}${note ? html`<span>${note}</span>` : nothing}</h3>
    ${content}
  </div>
`;

/** One message in OpenAI's shape: an assistant's turn with its reasoning and calls, or a tool's result. */
export function turn({ role, content, reasoning_content: reasoning, tool_calls: calls = [] }) {
  if (role === "tool") return html`<p class="tool-result">${content}</p>`;
  const saysNothing = !content && !calls.length; // it may have ended while reasoning
  const folded = html`
    <details ?open=${saysNothing}>
      <summary>Reasoning</summary>
      <p>${reasoning}</p>
    </details>
  `;
  return [
    reasoning ? folded : nothing,
    content ? html`<p>${content}</p>` : nothing,
    calls.map((call) => html`<p class="tool-call">${callText(call)}</p>`),
    saysNothing ? html`<p class="muted">No answer.</p>` : nothing,
  ];
}

export const callText = ({ function: { name, arguments: given } }) =>
  `${name}(${typeof given === "string" ? given : stringify(given)})`;
