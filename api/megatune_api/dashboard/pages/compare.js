import { ApiError } from "../api.js";
import { History } from "../charts/history.js";
import { lineChart } from "../charts/line-chart.js";
import { lineOf } from "../charts/lines.js";
import { chartsFor } from "../charts/metrics.js";
import { ChartView } from "../charts/view.js";
import * as format from "../format.js";
import { options } from "../forms/controls.js";
import { html, nothing } from "../html.js";
import { fetchJob, settingsOf } from "../job/settings.js";
import { card } from "../parts/card.js";
import { colourStyle } from "../parts/colours.js";
import { jobName } from "../parts/job-summary.js";
import { notice } from "../parts/messages.js";
import { foldedIfLong } from "../parts/settings.js";
import { addressOf, statusBadge } from "../queued/status.js";

export function comparePage(page, ids) {
  const asked = [...new Set(ids.split(",").filter(Boolean))].map((id, index) => ({
    id,
    colour: index,
    history: new History(),
  }));
  const view = new ChartView({ redraw: draw, refetch: () => page.refresh() });
  let runs, chosenKey;

  function choose(event) {
    chosenKey = event.target.value;
    draw();
  }

  function curves() {
    const metrics = chartsFor(runs.flatMap((run) => run.history.whole)).flatMap(({ series, ...chart }) =>
      series.map((one) => ({
        ...chart,
        ...one,
        title: one.name ? `${chart.title}: ${one.name}` : chart.title,
      })),
    );
    const metric = metrics.find(({ key }) => key === chosenKey) ?? metrics[0];
    if (!metric) return html`<p class="muted">None of these jobs has taken a step yet.</p>`;

    const lines = runs.map((run) =>
      lineOf({ ...metric, name: label(run, runs), colour: run.colour }, run.history, view.smoothing),
    );
    const titles = metrics.map(({ key, title }) => [key, title]);
    view.lastStep = Math.max(...runs.map((run) => run.history.whole.at(-1)?.step ?? 0));
    return html`
      <div class="chart-controls">
        <select aria-label="Metric" @change=${choose}>
          ${options(titles, metric.key)}
        </select>
        ${view.controls()}
      </div>
      ${lineChart({ ...metric, lines, view, main: true })}
    `;
  }

  function draw() {
    const gone = asked.filter((run) => run.missing).map((run) => (run.job ? jobName(run.job) : run.id));
    page.show(
      "Compare jobs",
      html`
        <header class="page-header"><h1>Compare ${format.counted(runs.length, "job")}</h1></header>
        ${notice("warning", gone.length > 0 && `Deleted, and so left out: ${gone.join(", ")}.`)}
        <section class="card" aria-label="Curves">${curves()}</section>
        ${card("What differs", differences(runs))}
      `,
    );
  }

  async function update(run) {
    try {
      run.job = await fetchJob(run.id);
      await run.history.update(run.job, view.range);
    } catch (error) {
      if (error.status !== 404) throw error;
      run.missing = true;
    }
  }

  page.poll(async () => {
    await Promise.all(asked.filter((run) => !run.missing).map(update));
    runs = asked.filter((run) => !run.missing);
    if (!runs.length) throw new ApiError("None of these jobs exists any more.", 404);
    draw();
  });
}

function label(run, runs) {
  const name = jobName(run.job);
  const shared = runs.some((other) => other !== run && jobName(other.job) === name);
  return shared ? `${name} …${run.id.slice(-4)}` : name;
}

function differences(runs) {
  const settings = runs.map(({ job }) => settingsOf(job));
  const labels = [...new Set(settings.flatMap(Object.keys))];
  const differing = labels.filter((name) => settings.some((one) => one[name] !== settings[0][name]));
  const row = (name, valueOf) => html`
    <tr>
      <th scope="row">${name}</th>
      ${runs.map((run, index) => html`<td data-heading=${label(run, runs)} .style=${colourStyle(run.colour)}><div>${valueOf(run, index)}</div></td>`)}
    </tr>
  `;
  const heading = (run) => html`
    <th class="keyed" .style=${colourStyle(run.colour)}>
      <a href=${addressOf(run.id)}>${label(run, runs)}</a>
    </th>
  `;
  return html`
    <div class="scrolls" tabindex="0">
      <table class="stacks compared" .style=${`--columns: ${runs.length}`}>
        <thead>
          <tr>
            <td></td>
            ${runs.map(heading)}
          </tr>
        </thead>
        <tbody>
          ${row("Status", ({ job }) => statusBadge(job))}
          ${differing.map((name) => row(name, (_, index) => foldedIfLong(settings[index][name] ?? "–")))}
        </tbody>
      </table>
    </div>
    ${differing.length || runs.length < 2 ? nothing : html`<p class="muted">Their settings are the same.</p>`}
  `;
}
