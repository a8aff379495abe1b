import { get, JOBS, post, remove } from "../api.js";
import { html } from "../html.js";
import { METHODS } from "../methods.js";
import { fileField, focusField, modelFields, settingFields } from "../new-job/fields.js";
import { noPreview, previewCards } from "../new-job/preview.js";
import { jobRequest } from "../new-job/request.js";
import { upload } from "../new-job/upload.js";
import { notice } from "../parts/messages.js";

export function newJobPage(page) {
  const files = {}; // by field: { name, size, share, id, problem, sent }
  let models = [];
  let [method] = Object.keys(METHODS);
  let busy = null; // "preview" or "start"
  let preview, stale, problem;

  function chooseFile({ target: input }) {
    const [field, chosen] = [input.name, input.files[0]];
    if (files[field]?.id) remove(`files/${files[field].id}`).catch(console.warn);
    delete files[field];
    if (chosen) {
      const file = (files[field] = { name: chosen.name, size: chosen.size });
      const update = (changes) => {
        Object.assign(file, changes);
        draw();
      };
      file.sent = upload(chosen, (share) => update({ share })).then(
        (id) => update({ id }),
        (error) => update({ problem: error.message }),
      );
    }
    draw();
  }

  function edited({ currentTarget: form }) {
    method = form.elements.method.value;
    stale = true;
    draw();
  }

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    const form = event.target;
    [busy, problem] = [event.submitter.value, null];
    draw();
    try {
      await Promise.all(Object.values(files).map((file) => file.sent));
      const request = jobRequest(form, files);
      if (busy === "start") {
        location.hash = `#/jobs/${(await post(JOBS, request)).id}`;
      } else {
        [preview, stale] = [null, false];
        draw();
        form.nextElementSibling.scrollIntoView({ block: "nearest" }); // on a narrow screen it lies below
        preview = await post(`${JOBS}/preview`, request);
      }
    } catch (error) {
      problem = error.message;
      focusField(form, error.param);
    }
    busy = null;
    draw();
  }

  function draw() {
    page.show(
      "New job",
      html`
        <header class="page-header"><h1>New job</h1></header>
        <div class="columns form-first">
          <form class="card" aria-label="New job" @input=${edited} @submit=${submit}>
            ${modelFields(models, method)}
            ${fileField("training_file", "Training file", files.training_file, chooseFile)}
            ${fileField("validation_file", "Validation file (optional)", files.validation_file, chooseFile)}
            ${settingFields(method)} ${notice("error", problem)}
            <div class="actions">
              <button value="preview" aria-disabled=${Boolean(busy)}>Preview</button>
              <button value="start" class="primary" aria-disabled=${Boolean(busy)}>Start training</button>
            </div>
          </form>
          <div>${preview ? previewCards(preview, { stale, method }) : noPreview(busy === "preview")}</div>
        </div>
      `,
    );
  }

  draw();
  get("models").then(({ data }) => {
    models = data;
    draw();
  }, console.warn); // they are only suggestions
}
