import { JOBS, post } from "../api.js";
import { control, grid, moreSettings, suggestions } from "../forms/controls.js";
import { Form } from "../forms/form.js";
import { suggested } from "../forms/suggested.js";
import { html, nothing } from "../html.js";
import { LABELS, OTHER } from "../new-job/fields.js";
import { fileFields } from "../new-job/files.js";
import { layoutOf } from "../new-job/layout.js";
import { noPreview, previewCards, showWhereLossBegins } from "../new-job/preview.js";
import { jobDraft, jobRequest, withPlace } from "../new-job/request.js";
import { addressOf } from "../queued/status.js";

export function newJobPage(page) {
  const draft = jobDraft();
  const form = new Form(draft, LABELS, draw);
  const offered = suggested(page, draft, draw);
  let preview; // `{ result, method, fingerprint }`

  async function showPreview(request) {
    const { fingerprint } = draft;
    preview = null;
    draw();
    document.getElementById("preview")?.scrollIntoView({ block: "nearest" }); // on a narrow screen it lies below
    preview = { result: await post(`${JOBS}/preview`, request), method: request.method.type, fingerprint };
    draw();
    showWhereLossBegins();
  }

  async function send(request, button) {
    try {
      if (button === "preview") await showPreview(request);
      else page.leaveFor(addressOf((await draft.create(JOBS, request)).id));
    } catch (error) {
      throw withPlace(error, form);
    }
  }

  function fields() {
    const { method, first, split, common, sections, folded } = layoutOf(form);
    const section = ({ title, fields }) =>
      fields.length
        ? html`<h3>${title}</h3>
            ${grid(form, fields)}`
        : nothing;
    return html`
      ${first.map((field) => control(form, field))} ${suggestions("models", offered.models)}
      ${fileFields(form, method, offered.files)} ${split.map((field) => control(form, field))}
      ${grid(form, common)}
      ${moreSettings(form, [...folded, OTHER], [sections.map(section), control(form, OTHER)])}
    `;
  }

  function draw() {
    const buttons = { preview: "Preview", start: "Start training" };
    const cards = preview && previewCards(preview, { stale: preview.fingerprint !== draft.fingerprint });
    page.show(
      "New job",
      html`
        <header class="page-header"><h1>New job</h1></header>
        <div class="columns form-first">
          ${form.view({ label: "New job", request: () => jobRequest(form), send, buttons }, fields())}
          <div id="preview">${cards ?? noPreview(form.busy === "preview")}</div>
        </div>
      `,
    );
  }

  draw();
}
