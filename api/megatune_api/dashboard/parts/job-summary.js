// How a job is named, and how far it has got, wherever it appears.

import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { METHODS } from "../methods.js"; // the service generates this module

export const isActive = (job) => ["validating_files", "queued", "running"].includes(job.status);
export const methodTitle = (job) => METHODS[job.method.type].title;
export const modelName = (job) => job.model.split("/").at(-1);
// An unnamed job goes by the end of its id, as its ft: name does. Its base model's name would be another job's.
export const jobName = (job) => job.suffix || `Job ${job.id.slice(-10)}`;

export const statusBadge = (job) =>
  html`<span class="badge ${job.status}"
    >${job.pause_requested ? "Pausing" : format.sentence(job.status)}</span
  >`;

export const timeLeft = (job) =>
  job.status === "running" && job.estimated_finish
    ? format.duration(job.estimated_finish - format.now())
    : null;

/** The figure to watch. With a grader it is the reward, as the loss then stays near zero and says little. */
export function headline({ method, latest_metrics: latest }) {
  const [measure, key] = METHODS[method.type].takes_grader ? ["reward", "reward_mean"] : ["loss", "loss"];
  return { measure, training: latest[`train_${key}`], validation: latest[`valid_${key}`] };
}

export function progress(job) {
  const { text, share } = position(job);
  const bar = html`<progress class=${job.status} aria-label="Progress" value=${share ?? nothing}></progress>`;
  return html`<div class="progress"><span>${text}</span>${share === undefined ? nothing : bar}</div>`;
}

/** `share` is null where work goes on but its end is unknown, and absent where there is nothing to draw. */
function position(job) {
  if (job.queue_position) return { text: `Number ${format.whole(job.queue_position)} in the queue` };
  const work = job.status === "running" ? job.progress : null;
  if (job.step && job.total_steps) {
    const phase = work && work.phase !== "training" ? ` · ${work.phase.replaceAll("_", " ")}` : "";
    return {
      text: `Step ${format.whole(job.step)} of ${format.whole(job.total_steps)}${phase}`,
      share: job.step / job.total_steps,
    };
  }
  if (work?.total) {
    const [amount, unit] = work.unit === "bytes" ? [format.bytes, ""] : [format.whole, ` ${work.unit}`];
    const text = `${format.sentence(work.phase)}, ${amount(work.done)} of ${amount(work.total)}${unit}`;
    return { text, share: work.done / work.total };
  }
  return isActive(job)
    ? { text: format.sentence(work?.phase ?? "starting"), share: null }
    : { text: "No steps taken" };
}
