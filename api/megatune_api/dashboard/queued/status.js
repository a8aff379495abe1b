// Where a job, an evaluation or an export stands. The three share one queue and one lifecycle.

import * as format from "../format.js";
import { html, nothing } from "../html.js";

export const STATUSES = [
  "validating_files",
  "queued",
  "running",
  "paused",
  "succeeded",
  "failed",
  "cancelled",
];

const PAGES = { ftjob: "jobs", eval: "evaluations", ftexport: "exports" }; // by the start of an id

export const addressOf = (id) => `#/${PAGES[id.split("-")[0]]}/${id}`;

export const isActive = (item) => ["validating_files", "queued", "running"].includes(item.status);

export const statusBadge = (item) =>
  html`<span class="badge ${item.status}"
    >${item.pause_requested ? "Pausing" : format.sentence(item.status)}</span
  >`;

/** The time on a worker, without pauses and waits. */
export const took = (item) =>
  item.finished_at && item.started_at ? format.duration(item.running_seconds) : null;

export const created = (item) =>
  html`<span class="muted" title=${format.moment(item.created_at)}>${format.ago(item.created_at)}</span>`;

/** For a list: why it failed, or how far it has got. */
export const standing = (item) =>
  item.error
    ? html`<small class="cause" title=${item.error.message}>${item.error.message}</small>`
    : progress(item);

export function progress(item) {
  const { text, share } = position(item);
  if (!text) return nothing;
  const bar = html`<progress
    class=${item.status}
    aria-label="Progress"
    value=${share ?? nothing}
  ></progress>`;
  return html`<div class="progress"><span>${text}</span>${share === undefined ? nothing : bar}</div>`;
}

/** `share` is null where work goes on but its end is unknown, and absent where there is nothing to draw. */
function position(item) {
  if (item.queue_position) return { text: `Number ${format.whole(item.queue_position)} in the queue` };
  const work = item.status === "running" ? item.progress : null;
  if (item.step && item.total_steps) {
    const phase = work && work.phase !== "training" ? ` · ${work.phase.replaceAll("_", " ")}` : "";
    return {
      text: `Step ${format.whole(item.step)} of ${format.whole(item.total_steps)}${phase}`,
      share: item.step / item.total_steps,
    };
  }
  if (work?.total) {
    const [amount, unit] = work.unit === "bytes" ? [format.bytes, ""] : [format.whole, ` ${work.unit}`];
    const text = `${format.sentence(work.phase)}, ${amount(work.done)} of ${amount(work.total)}${unit}`;
    return { text, share: work.done / work.total };
  }
  if (isActive(item)) return { text: format.sentence(work?.phase ?? "starting"), share: null };
  return { text: item.step === 0 ? "No steps taken" : "" };
}
