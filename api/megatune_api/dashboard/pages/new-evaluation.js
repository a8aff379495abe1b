import { EVALUATIONS } from "../api.js";
import {
  COMMON,
  evaluationDraft,
  evaluationRequest,
  fileOf,
  FOLDED,
  LABELS,
  modelFields,
  OPTIONAL_GRADER,
} from "../evaluation/request.js";
import { control, grid, moreSettings, suggestions } from "../forms/controls.js";
import { fileField } from "../forms/file-field.js";
import { Form } from "../forms/form.js";
import { suggested } from "../forms/suggested.js";
import { html } from "../html.js";
import { addressOf } from "../queued/status.js";

export function newEvaluationPage(page) {
  const draft = evaluationDraft();
  const form = new Form(draft, LABELS, draw);
  const offered = suggested(page, draft, draw);
  const handlers = {
    label: "New evaluation",
    request: () => evaluationRequest(form),
    send: async (request) => page.leaveFor(addressOf((await draft.create(EVALUATIONS, request)).id)),
    buttons: { start: "Start evaluating" },
  };

  function draw() {
    const method = "supervised"; // an evaluation reads a file's columns as a supervised job does
    const fields = html`
      ${form.place(
        ["models"],
        modelFields(form).map((field) => control(form, field)),
        "group",
      )}
      ${suggestions("models", offered.models)}
      ${fileField(form, fileOf(draft), { names: ["file", "columns"], label: "File of test rows", uploads: offered.files, method })}
      ${control(form, OPTIONAL_GRADER)} ${grid(form, COMMON)}
      ${moreSettings(form, FOLDED, grid(form, FOLDED))}
    `;
    page.show(
      handlers.label,
      html`
        <header class="page-header"><h1>${handlers.label}</h1></header>
        <div class="columns">${form.view(handlers, fields)}</div>
      `,
    );
  }

  draw();
}
