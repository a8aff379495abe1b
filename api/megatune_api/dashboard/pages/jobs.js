import { get, JOBS } from "../api.js";
import * as format from "../format.js";
import { html, live, nothing, repeat } from "../html.js";
import { headline, jobName, methodTitle, modelName, timeLeft } from "../parts/job-summary.js";
import { emptyState, notice } from "../parts/messages.js";
import { Listing } from "../queued/listing.js";
import { addressOf, created, standing, statusBadge } from "../queued/status.js";

export function jobsPage(page) {
  const chosen = (page.place.chosen ??= new Set());
  const jobs = new Listing(page, JOBS);
  let workers;

  function choose(job) {
    if (!chosen.delete(job.id)) chosen.add(job.id);
    draw();
  }

  function untickAll() {
    chosen.clear();
    draw();
  }

  function draw() {
    const stranded =
      workers.every((worker) => worker.status === "offline") &&
      jobs.items.some((job) => job.status === "queued");
    const compare = html`
      <button
        ?disabled=${chosen.size < 2}
        title="Tick two or more jobs"
        @click=${() => page.leaveFor(`#/compare/${[...chosen]}`)}
      >
        Compare${chosen.size ? ` (${chosen.size})` : ""}
      </button>
    `;
    page.show(
      "Jobs",
      html`
        <header class="page-header">
          <h1>Jobs</h1>
          <div class="actions">
            ${chosen.size ? html`<button class="quiet" @click=${untickAll}>Untick all</button>` : nothing}
            ${jobs.items.length > 1 || chosen.size ? compare : nothing}
            <a class="button primary" href="#/new">New job</a>
          </div>
        </header>
        ${notice("warning", stranded && html`No worker is running, so queued jobs wait. Start one with <code>megatune worker</code>.`)}
        ${jobs.view({ noun: "jobs", table: (items) => table(items, chosen, choose), welcome: welcome(), searchHint: "Search by name, model or id" })}
      `,
    );
  }

  page.poll(async () => {
    [{ data: workers }] = await Promise.all([get("workers"), jobs.update()]);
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
      ${repeat(
        jobs,
        ({ id }) => id,
        (job) => html`
          <tr>
            <td>
              <input
                type="checkbox"
                aria-label="Compare ${job.id}"
                .checked=${live(chosen.has(job.id))}
                @change=${() => choose(job)}
              />
            </td>
            <td>
              <a class="name" href=${addressOf(job.id)}>${jobName(job)}</a>
              <small>${methodTitle(job)} · ${modelName(job)}</small>
            </td>
            <td>${statusBadge(job)}</td>
            <td>${standing(job)}</td>
            <td data-suffix=${timeLeft(job) ? " left" : ""}>${timeLeft(job)}</td>
            <td>${latest(job)}</td>
            <td>${created(job)}</td>
          </tr>
        `,
      )}
    </tbody>
  </table>
`;
