// How a field is drawn.

import { html, live, nothing } from "../html.js";
import { confirmed } from "../parts/confirm.js";

const MOST_ROWS = 12;

export function control(form, field) {
  const { name, label, kind, hint, examples } = field;
  const draw = kind.options ? select : kind.isLong ? textArea : input;
  const content = html`
    <label class="field" for=${name}>${label}</label>
    ${draw(field, {
      text: form.text(field),
      isWrong: Boolean(form.errors.get(name)),
      onInput: (event) => form.write(field, event.target.value),
    })}
    ${hint ? html`<small>${hint}</small>` : nothing} ${examples ? exampleButtons(form, field) : nothing}
  `;
  return form.place([name, ...(field.aliases ?? [])], content, kind.isLong || field.isWide ? "wide" : "");
}

/** Two short fields to a row. */
export const grid = (form, fields) =>
  html`<div class="field-grid">${fields.map((field) => control(form, field))}</div>`;

/** A folded section. Its summary counts the `fields` that are set, so that none is overlooked. */
export function moreSettings(form, fields, content) {
  const count = fields.filter((field) => form.isSet(field)).length;
  return html`
    <details class="more-settings">
      <summary>More settings${count ? html` <b>${count} set</b>` : nothing}</summary>
      ${content}
    </details>
  `;
}

export const suggestions = (id, values) =>
  html`<datalist id=${id}>${values.map((value) => html`<option value=${value}></option>`)}</datalist>`;

const input = ({ name, placeholder, list }, { text, isWrong, onInput }) => html`
  <input
    id=${name}
    list=${list ?? nothing}
    placeholder=${placeholder ?? nothing}
    autocomplete="off"
    spellcheck="false"
    aria-invalid=${isWrong}
    .value=${live(text)}
    @input=${onInput}
  />
`;

const textArea = ({ name, placeholder }, { text, isWrong, onInput }) => html`
  <textarea
    id=${name}
    rows=${Math.min(Math.max(text.split("\n").length, 2), MOST_ROWS)}
    placeholder=${placeholder ?? nothing}
    spellcheck="false"
    aria-invalid=${isWrong}
    .value=${live(text)}
    @input=${onInput}
  ></textarea>
`;

const select = ({ name, placeholder, kind }, { text, isWrong, onInput }) => html`
  <select id=${name} class=${text ? "" : "unset"} aria-invalid=${isWrong} @change=${onInput}>
    ${options([...(placeholder ? [["", unsetTitle(placeholder, kind)]] : []), ...Object.entries(kind.options)], text)}
  </select>
`;

const unsetTitle = (placeholder, { options }) =>
  Object.values(options).includes(placeholder) ? `${placeholder} (default)` : placeholder;

/** `entries` are pairs of a value and its title. */
export const options = (entries, chosen) =>
  entries.map(
    ([value, title]) => html`<option value=${value} .selected=${live(value === chosen)}>${title}</option>`,
  );

function exampleButtons(form, field) {
  const texts = Object.values(field.examples).map(field.kind.write);
  const question = {
    title: "Replace what you wrote?",
    text: "The example takes its place.",
    verb: "Replace it",
  };
  const use = (text) => async () => {
    const isOwnWork = form.isSet(field) && !texts.includes(form.text(field));
    if (!isOwnWork || (await confirmed(question))) form.write(field, text);
  };
  const button = (title, index) =>
    html`<button type="button" class="link" @click=${use(texts[index])}>${title}</button>`;
  return html`<small class="examples">Examples: ${Object.keys(field.examples).map(button)}</small>`;
}
