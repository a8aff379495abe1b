import { jobPath, post, remove } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { figures } from "../parts/card.js";
import { confirmed } from "../parts/confirm.js";
import {
  headline,
  isActive,
  jobName,
  methodTitle,
  progress,
  statusBadge,
  timeLeft,
} from "../parts/job-summary.js";
import { downloadArchive } from "./checkpoints.js";

const CANCEL = {
  title: "Cancel this job?",
  text: "It cannot be resumed. Its checkpoints are kept.",
  verb: "Cancel job",
};
const DELETE = {
  title: "Delete this job?",
  text: "Its curves, checkpoints and model are deleted for good.",
  verb: "Delete job",
};

const canPause = (job) =>
  job.status === "queued" ||
  (job.status === "running" && job.method[job.method.type].hyperparameters.resumable !== false);

/** Each button keeps its place when its opposite takes over, so that the keyboard's focus stays on it. */
function buttons(job, finalCheckpoint, act) {
  const button = (label, work, kind = "") =>
    html`<button class=${kind} @click=${act(work)}>${label}</button>`;
  const order = (verb) => post(jobPath(job.id, verb));
  const cancel = async () => (await confirmed(CANCEL)) && order("cancel");
  const erase = async () => {
    if (!(await confirmed(DELETE))) return;
    await remove(jobPath(job.id));
    location.hash = "#/";
  };
  const pause = canPause(job) ? button("Pause", () => order("pause")) : nothing;
  const save = () => downloadArchive(finalCheckpoint);
  return [
    ["paused", "failed"].includes(job.status) ? button("Resume", () => order("resume"), "primary") : pause,
    isActive(job) || job.status === "paused" ? button("Cancel", cancel) : button("Delete", erase),
    finalCheckpoint ? button(`Download ${finalCheckpoint.kind}`, save, "primary") : nothing,
  ];
}

export function jobHeader(job, finalCheckpoint, act) {
  return html`
    <header class="page-header">
      <div>
        <div class="title">
          <h1>${jobName(job)}</h1>
          ${statusBadge(job)}
        </div>
        <p class="muted">${methodTitle(job)} · ${job.model} · <code>${job.id}</code></p>
      </div>
      <div class="actions">${buttons(job, finalCheckpoint, act)}</div>
    </header>
  `;
}

export function overview(job) {
  const { measure, training, validation } = headline(job);
  const speed = job.latest_metrics.tokens_per_second;
  const took = job.started_at && job.finished_at && format.duration(job.finished_at - job.started_at);
  return html`
    <section class="card overview" aria-label="Overview">
      ${progress(job)}
      ${figures({
        [`Training ${measure}`]: format.number(training),
        [`Validation ${measure}`]: format.number(validation),
        "Tokens a second": speed && format.whole(speed),
        ...(took ? { Took: took } : { "Time left": timeLeft(job) }),
      })}
    </section>
  `;
}
