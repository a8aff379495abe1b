import { lineChart } from "../charts/line-chart.js";
import { lineOf } from "../charts/lines.js";
import { chartsFor } from "../charts/metrics.js";
import { html, nothing } from "../html.js";
import { isActive } from "../queued/status.js";
import { emptyState } from "../parts/messages.js";

export function curves(job, history, view) {
  const [first, ...others] = chartsFor(history.whole);
  if (!first)
    return isActive(job) ? emptyState("No curves yet", "They appear with the first step.") : nothing;

  view.lastStep = history.whole.at(-1).step;
  const draw = (chart, main) =>
    lineChart({
      ...chart,
      lines: chart.series.map((series) => lineOf(series, history, view.smoothing)),
      view,
      main,
    });
  return html`
    <section class="card" aria-label="Curves">${draw(first, true)} ${view.controls()}</section>
    <div class="tiles small">
      ${others.map((chart) => html`<div class="card">${draw(chart, false)}</div>`)}
    </div>
  `;
}
