import { download, EVALUATIONS, FILES, get, pathOf } from "../api.js";
import { evaluate, FIELDS, LABELS } from "../evaluation/request.js";
import { evaluationName, isCompared, lettered, resultsCard, rowsCard } from "../evaluation/results.js";
import { readRows } from "../evaluation/rows.js";
import { reworded } from "../forms/wording.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";
import { fetchFileDetails, fileLabel, fileName } from "../parts/file-labels.js";
import { notice } from "../parts/messages.js";
import { settingsCard } from "../parts/settings.js";
import { Activity } from "../queued/activity.js";
import { button, header, lifecycleButtons } from "../queued/header.js";
import { progress, took } from "../queued/status.js";

const ROWS_AT_A_TIME = 20;

export function evaluationPage(page, id) {
  const path = pathOf(EVALUATIONS, id);
  const act = page.actor(draw);
  const activity = new Activity(path, act);
  let evaluation, rows, view;

  const rowHandlers = {
    onFilter: act((event) => (view = { filter: event.target.value, count: ROWS_AT_A_TIME })),
    onMore: act(() => (view.count += ROWS_AT_A_TIME)),
  };

  function buttons() {
    const saveRows = act(() => download(pathOf(FILES, evaluation.result_file, "content")));
    return [
      lifecycleButtons(evaluation, act, {
        path,
        noun: "evaluation",
        holds: "Its scores and replies",
        list: "#/evaluations",
        editAgain: () => evaluate(page, evaluation),
      }),
      evaluation.result_file ? button("Download every row", saveRows, true) : nothing,
    ];
  }

  function outcome() {
    const models = html`<ul>
      ${evaluation.models.map((name, index) => html`<li>${lettered(name, index)}</li>`)}
    </ul>`;
    if (!evaluation.results) return card("Models", [models, progress(evaluation)]);
    const waiting = evaluation.result_file
      ? "Reading the rows…"
      : "The file of its replies has been deleted.";
    const replies = rows
      ? rowsCard(evaluation, rows, view, rowHandlers)
      : card("Replies", html`<p class="muted">${waiting}</p>`);
    return [resultsCard(evaluation, rows), replies];
  }

  function draw() {
    const title = evaluationName(evaluation);
    const settings = Object.fromEntries(FIELDS.map(({ name, label }) => [label, evaluation[name]]));
    page.show(
      title,
      html`
        ${header(evaluation, { title, subtitle: fileName(evaluation.file), buttons: buttons() })}
        ${notice("error", evaluation.error && reworded(evaluation.error, LABELS))} ${outcome()}
        <div class="columns">
          ${activity.card()}
          ${settingsCard({ File: fileLabel(evaluation.file), Columns: evaluation.columns, ...settings, Took: took(evaluation) })}
        </div>
      `,
    );
  }

  page.poll(async () => {
    const current = await get(path);
    await Promise.all([activity.update(current), fetchFileDetails([current.file])]);
    evaluation = current;
    draw();
    if (rows || !evaluation.result_file) return;
    view = { filter: isCompared(evaluation) ? "differing" : "all", count: ROWS_AT_A_TIME };
    rows = await readRows(evaluation, () => page.isOpen);
    draw();
  });
}
