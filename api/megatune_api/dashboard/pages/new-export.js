import { CHECKPOINTS, get, pathOf } from "../api.js";
import { exportDraft, exportFields, LABELS } from "../export/request.js";
import * as format from "../format.js";
import { control } from "../forms/controls.js";
import { Form } from "../forms/form.js";
import { html } from "../html.js";
import { addressOf } from "../queued/status.js";

export function newExportPage(page, checkpointId) {
  const path = pathOf(CHECKPOINTS, checkpointId);
  const draft = exportDraft(checkpointId);
  const form = new Form(draft, LABELS, draw);
  const handlers = {
    label: "New export",
    request: () => form.readAll(exportFields(form)),
    send: async (request) => page.leaveFor(addressOf((await draft.create(`${path}/exports`, request)).id)),
    buttons: { start: "Start exporting" },
  };
  let checkpoint;

  function draw() {
    const {
      fine_tuned_model_checkpoint: name,
      fine_tuning_job_id: jobId,
      kind,
      step_number,
      bytes,
    } = checkpoint;
    page.show(
      handlers.label,
      html`
        <header class="page-header">
          <div>
            <h1>${handlers.label}</h1>
            <p class="muted">
              <a href=${addressOf(jobId)}>${name}</a> · the ${kind} of step ${format.whole(step_number)},
              ${format.bytes(bytes)}
            </p>
          </div>
        </header>
        <div class="columns">
          ${form.view(
            handlers,
            exportFields(form).map((field) => control(form, field)),
          )}
        </div>
      `,
    );
  }

  const load = async () => {
    checkpoint = await get(path);
    draw();
  };
  page.poll(load, { once: true });
}
