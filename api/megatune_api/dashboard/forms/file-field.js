// How a `DataFile` is drawn and read.

import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { columnPicker } from "./columns.js";
import { options } from "./controls.js";

/**
 * `names` are the API's for it, `uploads` the project's files, and `columns` those that apply to it now.
 * `extra` goes under it once a file is chosen. With `onRemove`, the whole field can be taken away.
 */
export function fileField(form, file, { names, label, uploads, method, columns, extra, onRemove }) {
  file.describe(method);
  const change = (work) => (event) => {
    form.errors.clearAround(names[0]);
    work(event.target);
  };
  const choose = change((input) => {
    if (input.files.length) file.upload(input.files[0]);
    input.value = ""; // or the browser would ignore the same file chosen again, although it may have been edited
  });
  const earlier = uploads.map((one) => [
    one.id,
    `${one.filename} · ${format.bytes(one.bytes)} · ${format.moment(one.created_at)}`,
  ]);
  const remove = change(onRemove ?? (() => file.pick(null)));
  const picker = columnPicker(file, {
    method,
    columns: columns ?? file.columns ?? {},
    hasError: Boolean(form.errors.get(names[0])),
    onChange: change,
  });
  const content = html`
    <div class="field">
      <label for=${names[0]}>${label}</label>
      ${file.isChosen || onRemove ? html`<button type="button" class="link" @click=${remove}>Remove</button>` : nothing}
    </div>
    <div class="drop-zone">
      <input type="file" id=${names[0]} title="" @change=${choose} />
      ${file.isChosen ? summary(file) : html`<span><b>Choose a file</b> or drop it here</span>`}
    </div>
    ${
      earlier.length && !file.local
        ? html`<select
            class=${file.id ? "" : "unset"}
            aria-label="Or an uploaded file"
            @change=${change((select) => file.pick(select.value || null))}
          >
            ${options([["", "Or one that you have uploaded"], ...earlier], file.id ?? "")}
          </select>`
        : nothing
    }
    ${file.problem && !form.errors.get(names[0]) ? html`<p class="mistake" role="alert">${file.problem}</p>` : nothing}
    ${file.isChosen ? [picker, extra] : nothing}
  `;
  return form.place(names, content);
}

function summary({ id, stored, local, isUploading, share }) {
  const details = stored && `${format.bytes(stored.bytes)}, uploaded ${format.moment(stored.created_at)}`;
  return html`
    <strong>${stored?.filename ?? local?.name ?? id}</strong>
    ${isUploading ? html`<progress aria-label="Uploading" value=${share ?? nothing}></progress>` : nothing}
    <small role="status">${details}</small>
  `;
}

/** The file's id. `name` is where a mistake goes. */
export function readFile(form, file, name, { required }) {
  if (file.problem) form.errors.set(name, file.problem);
  else if (required && !file.id) form.errors.set(name, "Choose a file.");
  return file.id ?? undefined;
}
