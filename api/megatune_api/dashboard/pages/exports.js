import { EXPORTS } from "../api.js";
import { exportsTable } from "../export/summary.js";
import { html } from "../html.js";
import { emptyState } from "../parts/messages.js";
import { Listing } from "../queued/listing.js";

export function exportsPage(page) {
  const exports = new Listing(page, EXPORTS);
  const act = page.actor(draw);
  const table = (items) => exportsTable(items, act, { withModel: true });
  const welcome = emptyState(
    "No exports yet",
    "Export, on a job's page, merges a checkpoint, converts it to GGUF or pushes it to Hugging Face.",
  );

  function draw() {
    page.show(
      "Exports",
      html`
        <header class="page-header"><h1>Exports</h1></header>
        ${exports.view({ noun: "exports", table, welcome })}
      `,
    );
  }

  page.poll(async () => {
    await exports.update();
    draw();
  });
}
