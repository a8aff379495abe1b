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
  const choices = { eventCount: EVENTS_AT_A_TIME, sampleStep: null, files: {} };
  let samples = [];
  let job, events, checkpoints, problem;
  let settled = false; // the job has stopped, and everything about it has been fetched since

  /** Turn something that the user asks for into an event handler that shows its outcome. */
  const act = (work) => async (event) => {
    problem = null;
    try {
      await work(event);
    } catch (error) {
      problem = error.message;
      scrollTo(0, 0);
    }
    settled = false;
    draw();
    page.refresh();
  };

  function draw() {
    page.show(
      jobName(job),
      html`
        ${jobHeader(
          job,
          checkpoints.find(({ final }) => final),
          act,
        )}
        ${notice("error", problem)} ${notice("error", job.error?.message)} ${overview(job)}
        ${curves(job, history, view)}
        ${samplesCard(
          samples,
          choices.sampleStep,
          act((event) => (choices.sampleStep = Number(event.target.value))),
        )}
        <div class="columns">
          <div>
            ${checkpointsCard(job, checkpoints, choices.files, act)}
            ${eventsCard(
              events,
              act(() => (choices.eventCount += EVENTS_AT_A_TIME)),
            )}
          </div>
          <div>
            ${job.memory ? card("Memory plan", memoryPlan(job.memory)) : nothing} ${settingsCard(job)}
          </div>
        </div>
      `,
    );
  }

  page.poll(async () => {
    const current = await fetchJob(id);
    if (!settled || current.status !== job.status) {
      [events, { items: checkpoints }, samples] = await Promise.all([
        newest(jobPath(id, "events"), choices.eventCount, { type: "message" }),
        newest(jobPath(id, "checkpoints"), Infinity),
        updatedSamples(current, samples),
      ]);
    }
    await history.update(current, view.range);
    job = current;
    settled = !isActive(job) && !(events.hasMore && events.items.length < choices.eventCount);
    draw();
  });
}
