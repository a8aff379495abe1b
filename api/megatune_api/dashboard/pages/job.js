import { EXPORTS, JOBS, newest, pathOf } from "../api.js";
import { History } from "../charts/history.js";
import { ChartView } from "../charts/view.js";
import { exportsTable } from "../export/summary.js";
import { reworded } from "../forms/wording.js";
import { html, nothing } from "../html.js";
import { checkpointsCard } from "../job/checkpoints.js";
import { curves } from "../job/curves.js";
import { jobHeader } from "../job/header.js";
import { overview } from "../job/overview.js";
import { samplesCard, updatedSamples } from "../job/samples.js";
import { fetchJob, jobSettingsCard } from "../job/settings.js";
import { LABELS } from "../new-job/fields.js";
import { card } from "../parts/card.js";
import { jobName } from "../parts/job-summary.js";
import { memoryPlan } from "../parts/memory-plan.js";
import { notice } from "../parts/messages.js";
import { Activity } from "../queued/activity.js";
import { isActive } from "../queued/status.js";

export function jobPage(page, id) {
  const act = page.actor(draw);
  const activity = new Activity(pathOf(JOBS, id), act);
  const history = new History();
  const view = new ChartView({ redraw: draw, refetch: () => page.refresh() });
  const openFiles = {};
  let samples = [];
  let job, checkpoints, exports, sampleStep, fetchedFor;

  const chooseSampleStep = act((event) => (sampleStep = Number(event.target.value)));

  function draw() {
    const plan = job.memory ? card("Memory plan", memoryPlan(job.memory)) : nothing;
    page.show(
      jobName(job),
      html`
        ${jobHeader(page, job, checkpoints, act)} ${notice("error", job.error && reworded(job.error, LABELS))}
        ${overview(job, checkpoints, act)} ${curves(job, history, view)}
        ${samplesCard(samples, sampleStep, chooseSampleStep)}
        <div class="columns">
          <div>
            ${checkpointsCard(page, job, checkpoints, openFiles, act)}
            ${exports.length ? card("Exports", exportsTable(exports, act, { withModel: false })) : nothing}
            ${activity.card()}
          </div>
          <div>${plan} ${jobSettingsCard(job)}</div>
        </div>
      `,
    );
  }

  page.poll(async () => {
    const current = await fetchJob(id);
    const state = [current.status, current.finished_at, current.bytes].join();
    if (isActive(current) || state !== fetchedFor) {
      [{ items: checkpoints }, samples] = await Promise.all([
        newest(pathOf(JOBS, id, "checkpoints"), Infinity),
        updatedSamples(current, samples),
      ]);
      fetchedFor = state;
    }
    [{ items: exports }] = await Promise.all([
      newest(EXPORTS, Infinity, { fine_tuning_job_id: id }),
      activity.update(current),
      history.update(current, view.range),
    ]);
    job = current;
    draw();
  });
}
