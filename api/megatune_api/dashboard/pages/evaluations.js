import { EVALUATIONS } from "../api.js";
import { lettered, scoreText } from "../evaluation/results.js";
import { html, nothing } from "../html.js";
import { fetchFileDetails, fileName } from "../parts/file-labels.js";
import { emptyState } from "../parts/messages.js";
import { table } from "../parts/table.js";
import { Listing } from "../queued/listing.js";
import { addressOf, created, standing, statusBadge } from "../queued/status.js";

const COLUMNS = {
  Evaluation: ({ id, file }) => html`<a class="name" href=${addressOf(id)}>${fileName(file)}</a>`,
  "Models and scores": ({ models, results }) =>
    models.map(
      (name, index) =>
        html`<div class="scored">
          ${lettered(name, index)}${results ? html`<b>${scoreText(results[index].score)}</b>` : nothing}
        </div>`,
    ),
  Status: (evaluation) => [statusBadge(evaluation), standing(evaluation)],
  Created: created,
};

export function evaluationsPage(page) {
  const evaluations = new Listing(page, EVALUATIONS);
  const welcome = emptyState(
    "No evaluations yet",
    "An evaluation has several models answer one file, and shows their scores and the rows on which they differ.",
  );
  page.poll(async () => {
    await evaluations.update();
    await fetchFileDetails(evaluations.items.map(({ file }) => file));
    page.show(
      "Evaluations",
      html`
        <header class="page-header">
          <h1>Evaluations</h1>
          <a class="button primary" href="#/evaluations/new">New evaluation</a>
        </header>
        ${evaluations.view({ noun: "evaluations", table: (items) => table(items, COLUMNS), welcome })}
      `,
    );
  });
}
