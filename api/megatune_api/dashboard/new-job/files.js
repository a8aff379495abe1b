// A job's data files. A draft holds the validation file first, and then the training files.

import { fileField, readFile } from "../forms/file-field.js";
import { number } from "../forms/kinds.js";
import { html, live, nothing } from "../html.js";

const REPEAT = "Times read in an epoch";

/** With several training files, or one that is repeated, the request has `training_files`: a mixture. */
export function filesOf(draft) {
  while (draft.files.length < 2) draft.files.push(draft.newFile());
  const [validation, ...training] = draft.files;
  const first = training[0].columns ?? {};
  // A file that the user has not mapped is read as the first one is, if it has those columns.
  const columnsOf = (file) => file.columns ?? (file.hasColumns(first) ? first : {});
  const differ = validation.isChosen && JSON.stringify(columnsOf(validation)) !== JSON.stringify(first);
  const isMixture = training.length > 1 || Boolean(training[0].repeat) || differ;
  const namesOf = (file) => {
    if (file === validation) return ["validation_file", ...(isMixture ? ["columns"] : [])];
    return isMixture ? [`training_files.${training.indexOf(file)}`] : ["training_file", "columns"];
  };
  return { validation, training, isMixture, columnsOf, namesOf };
}

export function fileFields(form, method, uploads) {
  const { draft } = form;
  const { validation, training, columnsOf, namesOf } = filesOf(draft);
  const field = (file, label, more) =>
    fileField(form, file, {
      names: namesOf(file),
      label,
      uploads,
      method,
      columns: columnsOf(file),
      ...more,
    });
  const replaceFiles = (files) => {
    draft.files = files;
    form.errors.clear(); // they go by the files' positions
    draft.edited();
  };
  const several = training.length > 1;
  const trainingField = (file, index) =>
    field(file, several ? `Training file ${index + 1}` : "Training file", {
      extra: several || file.repeat !== null ? repeatField(file) : nothing,
      onRemove: several ? () => replaceFiles(draft.files.filter((other) => other !== file)) : null,
    });
  const add = () => replaceFiles([...draft.files, draft.newFile()]);
  return html`
    ${training.map(trainingField)}
    ${training.at(-1).isChosen ? html`<button type="button" class="link add" @click=${add}>Mix in another file</button>` : nothing}
    ${field(validation, "Validation file (optional)")}
  `;
}

const repeatField = (file) => html`
  <label class="field inline">
    ${REPEAT}
    <input
      placeholder="1"
      autocomplete="off"
      .value=${live(file.repeat ?? "")}
      @input=${(event) => file.edit({ repeat: event.target.value })}
    />
  </label>
`;

/** The request's fields for the files. */
export function readFiles(form) {
  const { validation, training, isMixture, columnsOf, namesOf } = filesOf(form.draft);
  const entries = training.map((file) => {
    const [name] = namesOf(file);
    const repeat = form.read({ name, label: REPEAT, kind: number }, file.repeat ?? "");
    return { file: readFile(form, file, name, { required: true }), repeat, columns: columnsOf(file) };
  });
  const validation_file = readFile(form, validation, "validation_file", { required: false });
  if (!isMixture) return { training_file: entries[0].file, validation_file, columns: entries[0].columns };
  return { training_files: entries, validation_file, columns: validation_file && columnsOf(validation) };
}

/** The files of a draft that `readFiles` would read as `request` has them. */
export function savedFilesOf({ training_file, training_files, validation_file, columns = {} }) {
  const training = (training_files ?? [{ file: training_file }]).map((entry) => ({
    id: entry.file,
    columns: entry.columns ?? columns,
    repeat: (entry.repeat ?? 1) === 1 ? null : String(entry.repeat),
  }));
  return [
    { id: validation_file ?? null, columns: validation_file && training_files ? columns : null },
    ...training,
  ];
}
