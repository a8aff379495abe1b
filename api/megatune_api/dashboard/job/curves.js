import { lineChart } from "../charts/line-chart.js";
import { chartsFor, lineOf } from "../charts/metrics.js";
import { html, nothing } from "../html.js";
import { isActive } from "../parts/job-summary.js";
import { emptyState } from "../parts/messages.js";

export function curves(job, history, view) {
  const [first, ...others] = chartsFor(history.whole);
  if (!first)
    return isActive(job) ? emptyState("No curves yet", "They appear with the first step.") : nothing;

  const draw = (chart, main) =>
    lineChart({ ...chart, lines: chart.series.map((series) => lineOf(series, history.visible)), view, main });
  return html`
    <section class="card" aria-label="Curves">
      ${draw(first, true)} ${view.controls(history.whole.at(-1).step)}
    </section>
    <div class="tiles small">
      ${others.map((chart) => html`<div class="card">${draw(chart, false)}</div>`)}
    </div>
  `;
}
