import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { figures } from "../parts/card.js";
import { downloadArchive } from "../parts/checkpoint-files.js";
import { headline, timeLeft } from "../parts/job-summary.js";
import { progress, took } from "../queued/status.js";

export function overview(job, checkpoints, act) {
  const { measure, training, validation } = headline(job);
  const speed = job.latest_metrics.tokens_per_second;
  const best = checkpoints.find((checkpoint) => checkpoint.best);
  return html`
    <section class="card overview" aria-label="Overview">
      ${progress(job)}
      ${figures({
        [`Training ${measure}`]: format.number(training),
        [`Validation ${measure}`]: format.number(validation),
        "Tokens a second": speed && format.whole(speed),
        ...(job.finished_at ? { Took: took(job) } : { "Time left": timeLeft(job) }),
      })}
      ${best && !best.final ? bestCheckpoint(job, best, act) : nothing}
    </section>
  `;
}

/** The buttons at the top of the page are the final model's, which may have overfitted. */
function bestCheckpoint(job, best, act) {
  const { measure, validation } = headline(job, best.metrics);
  return html`
    <footer>
      <p>
        The best checkpoint is that of step ${format.whole(best.step_number)}, with a validation ${measure} of
        <b>${format.number(validation)}</b>.
      </p>
      <div class="actions">
        <a class="button" href="#/exports/new/${best.id}">Export the best</a>
        <button @click=${act(() => downloadArchive(best.id))}>Download the best</button>
      </div>
    </footer>
  `;
}
