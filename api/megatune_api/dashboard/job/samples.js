// Generated replies. Those of the chosen step stand beside what the model said to the same prompt before training.

import { get, jobPath } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";

const MOST_STEPS = 100;

/** The replies from before training and from the latest steps. A job that restarts takes back its later steps. */
export async function updatedSamples(job, known) {
  const fetchSets = async (params) => (await get(jobPath(job.id, "samples"), params)).data;
  const sets = known.length ? known.filter(({ step }) => step <= job.step) : await fetchSets({ step: 0 });
  const newer = await fetchSets({ after_step: sets.at(-1)?.step, order: "desc", limit: MOST_STEPS });
  return [...sets, ...newer.reverse()];
}

export function samplesCard(sets, chosenStep, choose) {
  if (!sets.length) return nothing;
  const steps = sets.map((set) => set.step);
  const step = chosenStep ?? steps.at(-1);
  const samplesAt = (step) =>
    sets.find((set) => set.step === step)?.samples.map((one) => ({ ...one, step })) ?? [];
  const [before, after] = [step ? samplesAt(0) : [], samplesAt(step)];
  const prompts = new Set(after.map((sample) => sample.prompt));

  const exchange = (prompt) => {
    const shown = [...before, ...after].filter((sample) => sample.prompt === prompt);
    return html`
      <article class="exchange">
        <p class="prompt">${prompt}</p>
        <div class="replies">${shown.map(reply)}</div>
      </article>
    `;
  };
  const chooser = html`
    <select aria-label="Step of the replies" @change=${choose}>
      ${steps.map((one) => html`<option value=${one} .selected=${one === step}>${stepName(one)}</option>`)}
    </select>
  `;
  return card("Sample replies", [...prompts].map(exchange), steps.length > 2 ? chooser : nothing);
}

const stepName = (step) => (step ? `After step ${format.whole(step)}` : "Before training");

const reply = (sample) => html`
  <div class="reply ${sample.step ? "after" : ""}">
    <h3>
      ${stepName(sample.step)}${sample.reward == null ? nothing : html`<span>reward ${format.number(sample.reward)}</span>`}
    </h3>
    ${sample.messages?.map(message) ?? turn(sample)}
  </div>
`;

const message = ({ role, content, reasoning_content, tool_calls }) =>
  role === "tool"
    ? html`<p class="tool-result">${content}</p>`
    : turn({ reply: content, reasoning: reasoning_content, tool_calls });

const turn = (parts) => html`
  ${parts.reasoning ? reasoning(parts) : nothing}
  <p>${[parts.reply, ...(parts.tool_calls ?? []).map(callText)].filter(Boolean).join("\n")}</p>
`;

// A reply that ended while reasoning has nothing else to show.
const reasoning = (parts) => html`
  <details ?open=${!parts.reply && !parts.tool_calls}>
    <summary>Reasoning</summary>
    <p>${parts.reasoning}</p>
  </details>
`;

const callText = (call) => `${call.function.name}(${call.function.arguments})`;
