// The form's fields, named as the API names them, so that an error's `param` finds its field.

import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { METHODS } from "../methods.js";
import { notice } from "../parts/messages.js";

const EXAMPLE_GRADER = JSON.stringify(
  {
    type: "string_check",
    name: "exact",
    operation: "eq",
    input: "{{sample.output_text}}",
    reference: "{{item.answer}}",
  },
  null,
  2,
);

const input = (name, label, placeholder) =>
  html`<label class="field"
    >${label}<input name=${name} placeholder=${placeholder} autocomplete="off" spellcheck="false"
  /></label>`;

const jsonArea = (name, label, placeholder) =>
  html`<label class="field"
    >${label}<textarea name=${name} rows="2" placeholder=${placeholder} spellcheck="false"></textarea>
  </label>`;

const graderField = html`<label class="field"
  >Grader<textarea
    name="grader"
    rows="8"
    required
    spellcheck="false"
    .defaultValue=${EXAMPLE_GRADER}
  ></textarea>
</label>`;

const environmentField = html`<label class="field"
  >Environment, in Python, to answer tool calls<textarea
    name="environment"
    rows="4"
    placeholder="def call(name, arguments, item, state): …"
    spellcheck="false"
  ></textarea>
</label>`;

const teacherField = html`<label class="field"
  >Teacher<input name="teacher" list="models" required autocomplete="off" spellcheck="false"
/></label>`;

const ownFields = ({ hyperparameters }) =>
  Object.entries(hyperparameters).map(([name, value]) => input(name, format.sentence(name), value));

export const modelFields = (models, method) => html`
  <label class="field">
    Base model
    <input
      name="model"
      list="models"
      required
      autocomplete="off"
      spellcheck="false"
      placeholder="HuggingFaceTB/SmolLM2-135M-Instruct"
    />
  </label>
  <small>A Hugging Face id, a local model, or an earlier job's ft: name.</small>
  <datalist id="models">${models.map(({ id }) => html`<option value=${id}></option>`)}</datalist>
  <label class="field">
    Method
    <select name="method">
      ${Object.entries(METHODS).map(([type, { title }]) => html`<option value=${type}>${title}</option>`)}
    </select>
  </label>
  <small>${METHODS[method].summary}</small>
  ${METHODS[method].takes_grader ? graderField : nothing}
  ${METHODS[method].takes_teacher ? teacherField : nothing}
`;

export function fileField(name, label, file, onChoose) {
  const busy = file && !file.id && !file.problem;
  return html`
    <label class="field">${label}<input type="file" name=${name} @change=${onChoose} /></label>
    ${busy ? html`<progress aria-label="Uploading" value=${file.share ?? nothing}></progress>` : nothing}
    ${file?.id ? html`<small class="good" role="status">Uploaded ${format.bytes(file.size)}.</small>` : nothing}
    ${notice("error", file?.problem)}
  `;
}

// Each method has its own slot in the list, so that lit-html never reuses one method's inputs for another's.
export const settingFields = (method) => html`
  <div class="field-grid">
    ${input("n_epochs", "Epochs", "auto")} ${input("batch_size", "Batch size", "auto")}
    ${input("learning_rate", "Learning rate", "auto")} ${input("rank", "LoRA rank", "none: full")}
  </div>
  ${input("suffix", "Name", "optional")}
  <details>
    <summary>More settings</summary>
    <div class="field-grid">
      ${input("max_steps", "Most steps", "auto")} ${input("max_seq_len", "Longest row", "auto")}
      ${input("seed", "Seed", "random")}
      ${Object.keys(METHODS).map((type) => (type === method ? ownFields(METHODS[type]) : nothing))}
    </div>
    ${METHODS[method].takes_grader ? environmentField : nothing}
    ${jsonArea("columns", "Columns, for unusual field names", '{"prompt": "text", "completion": "category"}')}
    ${jsonArea("hyperparameters", "Other hyperparameters", '{"lr_schedule": "constant", "eval_interval": 50}')}
  </details>
`;

/** Put the cursor in the field that `param`, such as `method.TYPE.hyperparameters.batch_size`, points at. */
export function focusField(form, param) {
  const names = param?.split(".").reverse() ?? [];
  const field = names.map((name) => form.elements.namedItem(name)).find(Boolean);
  field?.closest("details")?.setAttribute("open", "");
  field?.focus();
}
