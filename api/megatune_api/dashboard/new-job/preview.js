import * as format from "../format.js";
import { reworded } from "../forms/wording.js";
import { html, nothing } from "../html.js";
import { METHODS } from "../methods.js";
import { card, figures } from "../parts/card.js";
import { memoryPlan } from "../parts/memory-plan.js";
import { emptyState, notice } from "../parts/messages.js";
import { fromItsEnd } from "../parts/replies.js";
import { LABELS } from "./fields.js";

export const noPreview = (busy) =>
  busy
    ? emptyState(
        "Reading your data",
        "Tokenizing it and planning memory.",
        html`<progress aria-label="Previewing"></progress>`,
      )
    : emptyState(
        "See it before you train it",
        "Preview marks the text that the model will learn, counts the tokens, plans the memory and estimates the time. It needs no GPU.",
      );

export const previewCards = ({ result: preview, method }, { stale }) => html`
  ${notice("warning", stale && "The form has changed since this preview.")}
  ${preview.warnings.map((warning) => notice("warning", reworded({ message: warning }, LABELS)))}
  ${card(
    "Preview",
    html`
      ${figures({
        "Estimated time":
          preview.estimated_seconds == null ? null : format.duration(preview.estimated_seconds),
        Steps: format.whole(preview.steps),
        Examples: format.whole(preview.examples),
        "For validation": format.whole(preview.validation_examples),
        Tokens: format.whole(preview.tokens),
        "With loss": format.whole(preview.trained_tokens),
        Truncated: format.whole(preview.truncated),
        Dropped: format.whole(preview.dropped),
      })}
      ${preview.samples.map((sample) => example(sample, method))}
    `,
    html`<small><mark>Marked text</mark> carries loss</small>`,
  )}
  ${preview.memory ? card("Memory plan", memoryPlan(preview.memory)) : nothing}
`;

const CONTEXT_PIXELS = 100;

/** Once drawn: scroll each long example to the end of its prompt, which is what there is to check. */
export function showWhereLossBegins() {
  for (const box of document.querySelectorAll("#preview .from-its-end:has(mark)")) {
    const [top, marked] = [box, box.querySelector("mark")].map((part) => part.getBoundingClientRect().top);
    box.scrollTop += marked - top - CONTEXT_PIXELS;
  }
}

const VERDICTS = { true: "Desirable", false: "Undesirable" };
const PAIR = ["Chosen", "Rejected"];

/** One row of the file, as the one or more sequences that it became. */
function example({ segments, label }, method) {
  const sequences = Object.values(Object.groupBy(segments, ({ row }) => row));
  const titleOf = (index) => {
    if (METHODS[method].data === "pairs") return PAIR[index];
    const place = sequences.length > 1 && `Sequence ${index + 1} of ${sequences.length}`;
    return [VERDICTS[label], place].filter(Boolean).join(" · ");
  };
  const sequence = (segments, index) => html`
    <figure>
      ${titleOf(index) ? html`<figcaption>${titleOf(index)}</figcaption>` : nothing}
      ${fromItsEnd(html`<pre class="example">${segments.map(segment)}</pre>`)}
    </figure>
  `;
  return html`<div class="side-by-side">${sequences.map(sequence)}</div>`;
}

const segment = ({ text, trained }) => (trained ? html`<mark>${text}</mark>` : text);
