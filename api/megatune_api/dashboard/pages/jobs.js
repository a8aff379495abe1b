import { get, JOBS, newest } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import {
  headline,
  jobName,
  methodTitle,
  modelName,
  progress,
  statusBadge,
  timeLeft,
} from "../parts/job-summary.js";
import { emptyState, notice } from "../parts/messages.js";

const PAGE_SIZE = 25;

export function jobsPage(page) {
  const chosen = new Set();
  let count = PAGE_SIZE;
  let jobs, workers;

  function choose(job) {
    if (!chosen.delete(job.id)) chosen.add(job.id);
    draw();
  }

  function showMore() {
    count += PAGE_SIZE;
    page.refresh();
  }

  function draw() {
    const stranded =
      workers.every((worker) => worker.status === "offline") &&
      jobs.items.some((job) => job.status === "queued");
    const compare = () => (location.hash = `#/compare/${[...chosen]}`);
    page.show(
      "Jobs",
      html`
        <header class="page-header">
          <h1>Jobs</h1>
          <div class="actions">
            ${
              jobs.items.length > 1
                ? html`<button ?disabled=${chosen.size < 2} title="Tick two or more jobs" @click=${compare}>
                    Compare${chosen.size ? ` (${chosen.size})` : ""}
                  </button>`
                : nothing
            }
            <a class="button primary" href="#/new">New job</a>
          </div>
        </header>
        ${notice("warning", stranded && html`No worker is running, so queued jobs wait. Start one with <code>megatune worker</code>.`)}
        ${jobs.items.length ? table(jobs.items, chosen, choose) : welcome()}
        ${jobs.hasMore ? html`<button class="more" @click=${showMore}>Show older jobs</button>` : nothing}
      `,
    );
  }

  page.poll(async () => {
    [jobs, { data: workers }] = await Promise.all([newest(JOBS, count), get("workers")]);
    draw();
  });
}

const welcome = () =>
  emptyState(
    "No jobs yet",
    "Upload a data file, check what the model will learn, and start. Or, from a terminal:",
    html`<pre>megatune train data.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct</pre>`,
  );

function latest(job) {
  const { measure, training, validation } = headline(job);
  if ((validation ?? training) == null) return nothing;
  return html`${format.number(validation ?? training)}
    <small>${validation == null ? "training" : "validation"} ${measure}</small>`;
}

const table = (jobs, chosen, choose) => html`
  <div class="card flush">
    <table class="jobs">
      <thead>
        <tr>
          <th><span class="unseen">Compare</span></th>
          <th>Job</th>
          <th>Status</th>
          <th>Progress</th>
          <th>Time left</th>
          <th>Latest</th>
          <th>Created</th>
        </tr>
      </thead>
      <tbody>
        ${jobs.map(
          (job) => html`
            <tr>
              <td>
                <input
                  type="checkbox"
                  aria-label="Compare ${job.id}"
                  .checked=${chosen.has(job.id)}
                  @change=${() => choose(job)}
                />
              </td>
              <td>
                <a class="name" href="#/jobs/${job.id}">${jobName(job)}</a>
                <small>${methodTitle(job)} · ${modelName(job)}</small>
              </td>
              <td>${statusBadge(job)}</td>
              <td>
                ${job.error ? html`<small class="cause" title=${job.error.message}>${job.error.message}</small>` : progress(job)}
              </td>
              <td data-suffix=${timeLeft(job) ? " left" : ""}>${timeLeft(job)}</td>
              <td>${latest(job)}</td>
              <td class="muted" title=${format.moment(job.created_at)}>${format.ago(job.created_at)}</td>
            </tr>
          `,
        )}
      </tbody>
    </table>
  </div>
`;
