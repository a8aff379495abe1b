// The form's fields, named as the API names them, so that an error's `param` finds its field.

import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { METHODS } from "../parts/job-summary.js";
import { notice } from "../parts/messages.js";

const METHOD_HINTS = {
  supervised: "Imitate the replies in the data.",
  dpo: "Prefer each pair's chosen reply to its rejected one.",
  reinforcement: "Sample replies, grade them, and favour the better ones.",
  reward_model: "Learn to score replies, from chosen and rejected pairs.",
};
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
      ${Object.entries(METHODS).map(([type, name]) => html`<option value=${type}>${name}</option>`)}
    </select>
  </label>
  <small>${METHOD_HINTS[method]}</small>
  ${
    method === "reinforcement"
      ? html`<label class="field"
          >Grader<textarea
            name="grader"
            rows="8"
            required
            spellcheck="false"
            .defaultValue=${EXAMPLE_GRADER}
          ></textarea>
        </label>`
      : nothing
  }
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

export const settingFields = () => html`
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
    </div>
    ${jsonArea("columns", "Columns, for unusual field names", '{"prompt": "text", "completion": "category"}')}
    ${jsonArea("hyperparameters", "Other hyperparameters", '{"lr_schedule": "constant", "eval_interval": 50}')}
  </details>
`;

/** Put the cursor in the field that `param`, such as `method.dpo.hyperparameters.batch_size`, points at. */
export function focusField(form, param) {
  const names = param?.split(".").reverse() ?? [];
  const field = names.map((name) => form.elements.namedItem(name)).find(Boolean);
  field?.closest("details")?.setAttribute("open", "");
  field?.focus();
}
