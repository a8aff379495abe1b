// One visit to a form: reading its draft, sending it, and showing what is wrong.
//
// A field is `{ name, label, kind }`, where `name` is the API's. It may also have:
// - `placeholder`, `hint`, `examples`, `list` (the id of its suggestions) and `isWide`, for how it is drawn;
// - `initial` text, `required`, and a `key` to be kept under in place of its name;
// - `aliases`, other names whose errors it shows; and `decidesOthers`, if its value changes which fields apply.

import { html, nothing } from "../html.js";
import { setAt, valueAt } from "../json.js";
import { notice, showProblem } from "../parts/messages.js";
import { FormErrors, placeOf, showFirstError, WHOLE_FORM } from "./errors.js";

const CLEAR = { title: "Clear the form?", text: "Files that you have uploaded are kept.", verb: "Clear it" };
const WORD_FOR_EMPTY = /^(none|never|random|all)\b/; // at the start of a placeholder

export class Form {
  busy = null; // the value of the button that was pressed

  constructor(draft, labels, redraw) {
    Object.assign(this, { draft, redraw, errors: new FormErrors(labels) });
    draft.onChange = redraw;
    for (const file of draft.files) file.forgetDetails();
  }

  text(field) {
    return this.draft.texts[field.key ?? field.name] ?? field.initial ?? "";
  }

  /** Typing a placeholder's own word, such as "none", is the same as typing nothing. */
  isSet(field, text = this.text(field)) {
    return !["", WORD_FOR_EMPTY.exec(field.placeholder)?.[0]].includes(text.trim().toLowerCase());
  }

  write(field, text) {
    if (field.decidesOthers) this.errors.clear();
    else this.errors.clearAround(field.name);
    this.draft.set(field.key ?? field.name, text);
  }

  /** A field's value. A mistake in it is noted, so that the user sees all of them at once. */
  read(field, text = this.text(field)) {
    try {
      const value = this.isSet(field, text) ? field.kind.read(text) : undefined;
      if (value === undefined && field.required) throw new Error("is needed.");
      return value;
    } catch (error) {
      this.errors.set(field.name, `${field.label} ${error.message}`);
    }
  }

  /** An object with each field's value under its name. */
  readAll(fields) {
    const values = {};
    for (const field of fields) {
      const value = this.read(field);
      if (value !== undefined) setAt(values, field.name, value);
    }
    return values;
  }

  /** The form's element. On a press, `send` gets what `request` has read, unless that found a mistake. */
  view({ label, request, send, buttons }, content) {
    if (this.draft.failure) queueMicrotask(() => this.#showFailure(label)); // once this has been drawn
    const button = ([value, text], index, all) => html`
      <button
        value=${value}
        class=${index === all.length - 1 ? "primary" : ""}
        aria-disabled=${Boolean(this.busy)}
      >
        ${text}
      </button>
    `;
    return html`
      <form
        class="card"
        aria-label=${label}
        novalidate
        @submit=${(event) => this.#submit(event, request, send)}
      >
        ${content}
        <footer>
          ${notice("error", this.errors.get(WHOLE_FORM))}
          <div class="actions">
            <button type="button" class="quiet" @click=${() => this.#clear()}>Clear</button>
            ${Object.entries(buttons).map(button)}
          </div>
        </footer>
      </form>
    `;
  }

  /** Wrap `content` as the place that shows errors about any of the API's `names`. They are kept under the first. */
  place(names, content, kind = "") {
    const error = this.errors.get(names[0]);
    return html`
      <div class="place ${kind}" data-names=${names.join(" ")}>
        ${content} ${error ? html`<p class="mistake" role="alert">${error}</p>` : nothing}
      </div>
    `;
  }

  async #submit(event, request, send) {
    event.preventDefault();
    if (this.busy) return;
    const element = event.target;
    this.busy = event.submitter.value;
    this.errors.clear();
    this.redraw();
    try {
      await Promise.all(this.draft.files.map((file) => file.settled()));
      const body = request();
      if (!this.errors.size) await send(body, this.busy);
    } catch (error) {
      this.errors.report(placeOf(error.param, element), error);
    }
    this.busy = null;
    this.redraw();
    if (element.isConnected) showFirstError(element);
    else if (this.errors.size) this.#tellElsewhere(element.ariaLabel);
  }

  /** The user left while the form was being sent, and would otherwise believe that it had worked. */
  #tellElsewhere(label) {
    const [[param, message]] = this.errors;
    this.draft.failure = { param, message };
    showProblem(`The ${label.toLowerCase()} was not started. ${message}`);
  }

  #showFailure(label) {
    const { failure } = this.draft;
    const element = document.querySelector("form");
    if (!failure || element?.ariaLabel !== label) return;
    this.draft.failure = null;
    const place = placeOf(failure.param, element);
    if (place === WHOLE_FORM) return;
    this.errors.report(place, failure);
    this.redraw();
    showFirstError(element);
  }

  async #clear() {
    if (await this.draft.replace({}, CLEAR)) this.errors.clear();
    this.redraw();
  }
}

export const labelsOf = (fields) => Object.fromEntries(fields.map(({ name, label }) => [name, label]));

/** The texts of a draft that `readAll` would read as `values`. */
export function textsOf(fields, values) {
  const given = fields.filter(({ name }) => valueAt(values, name) != null);
  return Object.fromEntries(
    given.map(({ key, name, kind }) => [key ?? name, kind.write(valueAt(values, name))]),
  );
}
