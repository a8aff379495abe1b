import { jobPath, newest } from "../api.js";
import { History } from "../charts/history.js";
import { ChartView } from "../charts/view.js";
import { html, nothing } from "../html.js";
import { checkpointsCard } from "../job/checkpoints.js";
import { curves } from "../job/curves.js";
import { eventsCard } from "../job/events.js";
import { jobHeader, overview } from "../job/header.js";
import { samplesCard, updatedSamples } from "../job/samples.js";
import { fetchJob, settingsCard } from "../job/settings.js";
import { card } from "../parts/card.js";
import { isActive, jobName } from "../parts/job-summary.js";
import { memoryPlan } from "../parts/memory-plan.js";
import { notice } from "../parts/messages.js";

const EVENTS_AT_A_TIME = 50;

export function jobPage(page, id) {
  const history = new History();
  const view = new ChartView({ redraw: draw, refetch: () => page.refresh() });
  const openFiles = {};
  let eventCount = EVENTS_AT_A_TIME;
  let samples = [];
  let job, events, checkpoints, sampleStep, problem, fetchedFor;

  /** Turn something that the user asks for into an event handler that shows its outcome. */
  const act = (work) => async (event) => {
    problem = null;
    try {
      await work(event);
    } catch (error) {
      problem = error.message;
      scrollTo(0, 0);
    }
    draw();
    page.refresh();
  };
  const chooseSampleStep = act((event) => (sampleStep = Number(event.target.value)));
  const showMoreEvents = act(() => (eventCount += EVENTS_AT_A_TIME));

  function draw() {
    const finalCheckpoint = checkpoints.find(({ final }) => final);
    const plan = job.memory ? card("Memory plan", memoryPlan(job.memory)) : nothing;
    page.show(
      jobName(job),
      html`
        ${jobHeader(job, finalCheckpoint, act)} ${notice("error", problem ?? job.error?.message)}
        ${overview(job)} ${curves(job, history, view)} ${samplesCard(samples, sampleStep, chooseSampleStep)}
        <div class="columns">
          <div>
            ${checkpointsCard(job, checkpoints, openFiles, act)} ${eventsCard(events, showMoreEvents)}
          </div>
          <div>${plan} ${settingsCard(job)}</div>
        </div>
      `,
    );
  }

  page.poll(async () => {
    const current = await fetchJob(id);
    const wanted = [current.status, current.finished_at, eventCount].join();
    if (isActive(current) || wanted !== fetchedFor) {
      [events, { items: checkpoints }, samples] = await Promise.all([
        newest(jobPath(id, "events"), eventCount, { type: "message" }),
        newest(jobPath(id, "checkpoints"), Infinity),
        updatedSamples(current, samples),
      ]);
      fetchedFor = wanted;
    }
    await history.update(current, view.range);
    job = current;
    draw();
  });
}
