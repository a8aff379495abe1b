import { JOBS, pathOf } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { editAgain } from "../new-job/request.js";
import { figures } from "../parts/card.js";
import { downloadArchive } from "../parts/checkpoint-files.js";
import { headline, jobName, methodTitle, timeLeft } from "../parts/job-summary.js";
import { button, header, lifecycleButtons, needsEditing } from "../queued/header.js";
import { progress, took } from "../queued/status.js";
import { shippingButtons } from "./checkpoints.js";

export function jobHeader(page, job, checkpoints, act) {
  const final = checkpoints.find((checkpoint) => checkpoint.final);
  const finalAndBest = checkpoints.filter((checkpoint) => checkpoint.final || checkpoint.best);
  const lifecycle = lifecycleButtons(job, act, {
    path: pathOf(JOBS, job.id),
    noun: "job",
    holds: "Its curves, checkpoints and model",
    list: "#/",
    canPause: job.method[job.method.type].hyperparameters.resumable !== false,
  });
  const buttons = [
    lifecycle,
    button(
      "Edit and run again",
      act(() => editAgain(page, job)),
      needsEditing(job),
    ),
    final ? shippingButtons(page, job, final, finalAndBest, act) : nothing,
    final
      ? button(
          `Download ${final.kind}`,
          act(() => downloadArchive(final.id)),
          true,
        )
      : nothing,
  ];
  return header(job, { title: jobName(job), subtitle: `${methodTitle(job)} · ${job.model}`, buttons });
}

export function overview(job, checkpoints) {
  const { measure, training, validation } = headline(job);
  const speed = job.latest_metrics.tokens_per_second;
  const best = checkpoints.find((checkpoint) => checkpoint.best);
  const bestScore = best && format.number(headline(job, best.metrics).validation);
  return html`
    <section class="card overview" aria-label="Overview">
      ${progress(job)}
      ${figures({
        [`Training ${measure}`]: format.number(training),
        [`Validation ${measure}`]: format.number(validation),
        ...(best && { [`Best, at step ${format.whole(best.step_number)}`]: bestScore }),
        "Tokens a second": speed && format.whole(speed),
        ...(job.finished_at ? { Took: took(job) } : { "Time left": timeLeft(job) }),
      })}
    </section>
  `;
}
