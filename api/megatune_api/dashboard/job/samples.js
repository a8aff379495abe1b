// Generated replies. Those of the chosen step stand beside what the model said to the same prompt before training.

import { get, JOBS, pathOf } from "../api.js";
import * as format from "../format.js";
import { options } from "../forms/controls.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";
import { exchange, reply, turn } from "../parts/replies.js";

const MOST_STEPS = 100;

/** The replies from before training and from the latest steps. A job that restarts takes back its later steps. */
export async function updatedSamples(job, known) {
  const fetchSets = async (params) => (await get(pathOf(JOBS, job.id, "samples"), params)).data;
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
  const before = step ? samplesAt(0) : [];
  const after = samplesAt(step);
  const prompts = new Set(after.map((sample) => sample.prompt));

  const repliesTo = (prompt) =>
    [...before, ...after].filter((sample) => sample.prompt === prompt).map(sampleReply);
  const exchanges = [...prompts].map((prompt) => exchange(prompt, repliesTo(prompt)));
  const names = steps.map((one) => [one, stepName(one)]);
  const chooser = html`
    <select aria-label="Step of the replies" @change=${choose}>
      ${options(names, step)}
    </select>
  `;
  const hasChoice = steps.filter((one) => one > 0).length > 1; // step 0 is shown beside any other
  return card("Sample replies", exchanges, hasChoice ? chooser : nothing);
}

const stepName = (step) => (step ? `After step ${format.whole(step)}` : "Before training");

function sampleReply({ step, reward, messages, reply: content, reasoning, tool_calls }) {
  const note = reward == null ? null : `reward ${format.number(reward)}`;
  const turns = messages ?? [{ content, reasoning_content: reasoning, tool_calls }];
  return reply({ title: stepName(step), note, kind: step ? "after" : "" }, turns.map(turn));
}
