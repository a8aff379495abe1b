import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { METHODS } from "../methods.js";
import { card, figures } from "../parts/card.js";
import { memoryPlan } from "../parts/memory-plan.js";
import { emptyState, notice } from "../parts/messages.js";

export const noPreview = (busy) =>
  busy
    ? emptyState(
        "Reading your data",
        "Tokenizing it and planning memory.",
        html`<progress aria-label="Previewing"></progress>`,
      )
    : emptyState(
        "See it before you train it",
        "Preview marks the text that the model will learn, counts the tokens and plans the memory. It needs no GPU.",
      );

export const previewCards = (preview, { stale, method }) => html`
  ${notice("warning", stale && "The form has changed since this preview.")}
  ${preview.warnings.map((warning) => notice("warning", warning))}
  ${card(
    "Preview",
    html`
      ${figures({
        Examples: format.whole(preview.examples),
        Tokens: format.whole(preview.tokens),
        "With loss": format.whole(preview.trained_tokens),
        Truncated: format.whole(preview.truncated),
        Dropped: format.whole(preview.dropped),
        Steps: format.whole(preview.steps),
        "Estimated time": preview.estimated_seconds == null ? "–" : format.duration(preview.estimated_seconds),
      })}
      ${METHODS[method].data === "pairs" ? html`<small>Each shows the chosen reply, then the rejected one.</small>` : nothing}
      ${preview.samples.map(example)}
    `,
    html`<small><mark>Marked text</mark> carries loss</small>`,
  )}
  ${preview.memory ? card("Memory plan", memoryPlan(preview.memory)) : nothing}
`;

const LABELS = { true: "Desirable", false: "Undesirable" };

const example = ({ segments, label }) => html`
  ${label in LABELS ? html`<small>${LABELS[label]}</small>` : nothing}
  <pre class="example" tabindex="0">${segments.map(segment)}</pre>
`;

const segment = ({ text, trained }) => (trained ? html`<mark>${text}</mark>` : text);
