import { History } from "../charts/history.js";
import { lineChart } from "../charts/line-chart.js";
import { chartsFor, lineOf } from "../charts/metrics.js";
import { ChartView } from "../charts/view.js";
import { html } from "../html.js";
import { fetchJob, settingsOf } from "../job/settings.js";
import { card } from "../parts/card.js";
import { jobName, statusBadge } from "../parts/job-summary.js";

export function comparePage(page, ids) {
  const runs = ids.split(",").map((id, index) => ({ id, colour: index % 8, history: new History() }));
  const view = new ChartView({ redraw: draw, refetch: () => page.refresh() });
  let chosenKey;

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
      lineOf({ ...metric, name: label(run, runs), colour: run.colour }, run.history.visible),
    );
    return html`
      <div class="chart-controls">
        <select aria-label="Metric" @change=${choose}>
          ${metrics.map(({ key, title }) => html`<option value=${key} .selected=${key === metric.key}>${title}</option>`)}
        </select>
        ${view.controls(Math.max(...runs.map((run) => run.job.step ?? 0)))}
      </div>
      ${lineChart({ ...metric, lines, view, main: true })}
    `;
  }

  function draw() {
    page.show(
      "Compare jobs",
      html`
        <header class="page-header"><h1>Compare ${runs.length} jobs</h1></header>
        <section class="card" aria-label="Curves">${curves()}</section>
        ${card("What differs", differences(runs))}
      `,
    );
  }

  page.poll(async () => {
    await Promise.all(
      runs.map(async (run) => {
        run.job = await fetchJob(run.id);
        await run.history.update(run.job, view.range);
      }),
    );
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
  const names = [...new Set(settings.flatMap(Object.keys))].filter((name) =>
    settings.some((one) => one[name] !== settings[0][name]),
  );
  const row = (name, cells) =>
    html`<tr>
      <th scope="row">${name}</th>
      ${cells.map((cell) => html`<td>${cell ?? "–"}</td>`)}
    </tr>`;
  const heading = (run) => html`
    <th class="keyed" .style=${`--colour: var(--series-${run.colour})`}>
      <a href="#/jobs/${run.id}">${label(run, runs)}</a>
    </th>
  `;
  return html`
    <div class="scrolls" tabindex="0">
      <table .style=${`--columns: ${runs.length}`}>
        <thead>
          <tr>
            <td></td>
            ${runs.map(heading)}
          </tr>
        </thead>
        <tbody>
          ${row(
            "Status",
            runs.map(({ job }) => statusBadge(job)),
          )}
          ${names.map((name) =>
            row(
              name,
              settings.map((one) => one[name]),
            ),
          )}
        </tbody>
      </table>
    </div>
  `;
}
