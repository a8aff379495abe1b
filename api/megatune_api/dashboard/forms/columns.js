// Which of a file's own fields plays which part in training.

import { html, live, nothing } from "../html.js";
import { METHODS } from "../methods.js";
import { options } from "./controls.js";

const PARTS = {
  prompt: "Prompt",
  completion: "Reply",
  chosen: "Chosen reply",
  rejected: "Rejected reply",
  label: "Label (true is good)",
  system: "System message",
  input: "Text after the prompt",
  reasoning: "Reasoning",
  messages: "Whole conversation",
  history: "Earlier turns",
  tools: "Tools",
  text: "Plain text",
};
const CONTEXT = ["system", "input", "messages", "history", "tools"];
// By the kind of data that a method takes: the parts that a table needs, and those that it may also have.
const PARTS_OF = {
  demonstrations: [
    ["prompt", "completion"],
    [...CONTEXT, "reasoning", "text"],
  ],
  labelled: [
    ["prompt", "completion", "label"],
    [...CONTEXT, "reasoning"],
  ],
  pairs: [["prompt", "chosen", "rejected"], CONTEXT],
  prompts: [["prompt"], CONTEXT],
};

/** Lets the user map the file's columns. It starts open if the file cannot be read without a mapping. */
export function columnPicker(file, { method, columns, hasError, onChange }) {
  const mapped = Object.keys(columns);
  const [needed, optional] = PARTS_OF[METHODS[method].data];
  const main = [...new Set([...needed, ...mapped.filter((part) => !optional.includes(part))])];
  const isNeeded = file.layout?.needs_columns;

  const partField = (part) => {
    const choose = onChange(({ value }) => {
      const entries = Object.entries({ ...columns, [part]: value });
      file.edit({ columns: Object.fromEntries(entries.filter(([, name]) => name)) });
    });
    return partSelect(part, columns[part], file.layout, choose);
  };
  const parts = html`
    ${file.layout || file.problem ? nothing : html`<small>Reading its columns…</small>`}
    ${isNeeded ? html`<small>Say which of the file's columns is which.</small>` : nothing}
    <div class="field-grid">${main.map(partField)}</div>
    <details ?open=${optional.some((part) => part in columns)}>
      <summary>Other parts</summary>
      <div class="field-grid">${optional.map(partField)}</div>
    </details>
  `;
  return html`
    <details class="column-picker" ?open=${isNeeded || hasError || mapped.length > 0}>
      <summary>Columns and encoding</summary>
      ${file.id ? parts : nothing} ${encodingField(file, onChange)}
    </details>
  `;
}

function partSelect(part, chosen, layout, choose) {
  const fields = layout?.fields ?? [];
  const found = fields.find((field) => field.part === part);
  const shown = chosen ? fields.find((field) => field.name === chosen) : found;
  const entries = [
    ["", found ? `Found: ${found.name}` : "None"],
    ...fields.map(({ name }) => [name, name]),
    ...(chosen && !shown ? [[chosen, layout ? `${chosen} (not in this file)` : chosen]] : []),
  ];
  return html`
    <div class="part">
      <label class="field">
        ${PARTS[part] ?? part}
        <select class=${chosen ? "" : "unset"} @change=${choose}>
          ${options(entries, chosen ?? "")}
        </select>
      </label>
      <small class="one-line" title=${shown?.example ?? nothing}>${shown?.example}</small>
    </div>
  `;
}

/** A stored file never changes, so naming its encoding uploads it again. */
function encodingField(file, onChange) {
  const encoding = file.stored?.encoding;
  if (!file.local)
    return html`<small
      >Encoding: ${encoding ?? "detected"}. To name one, choose the file from your disk again.</small
    >`;
  const reupload = onChange(() => file.upload(file.local));
  return html`
    <label class="field">
      Encoding, if the text looks wrong
      <input
        placeholder="detected; or cp1250, shift_jis…"
        autocomplete="off"
        spellcheck="false"
        .value=${live(file.encoding)}
        @input=${(event) => (file.encoding = event.target.value)}
        @change=${reupload}
      />
    </label>
  `;
}
