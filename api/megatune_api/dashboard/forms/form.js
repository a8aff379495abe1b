// One visit to a form: reading its draft, sending it, and putting each error beside its field.
//
// A field is `{ name, label, kind }`, and may have a `placeholder`, a `hint`, an `initial` text, `examples`, the id of
// a `list` of suggestions, `required`, `isWide`, and a `key` to be kept under in place of its name. `name` is the
// API's, and so are any `aliases` whose errors it shows too.

import { html, nothing } from "../html.js";
import { setAt, valueAt } from "../json.js";
import { notice } from "../parts/messages.js";
import { fieldPath, reworded } from "./wording.js";

const WHOLE_FORM = "form";
const CLEAR = { title: "Clear the form?", text: "Files that you have uploaded are kept.", verb: "Clear it" };

export class Form {
  busy = null; // the value of the button that was pressed
  #errors = new Map();
  #labels;

  /** `labels` are by the API's names, for the service's errors. */
  constructor(draft, labels, redraw) {
    Object.assign(this, { draft, redraw });
    this.#labels = labels;
    draft.onChange = redraw;
    for (const file of draft.files) file.forgetDetails();
  }

  text(field) {
    return this.draft.texts[field.key ?? field.name] ?? field.initial ?? "";
  }

  write(field, text) {
    this.pardon(field.name);
    this.draft.set(field.key ?? field.name, text);
  }

  /** A field's value. A mistake in it is noted, so that the user sees all of them at once. */
  read(field, text = this.text(field)) {
    try {
      if (text.trim()) return field.kind.read(text);
      if (field.required) throw new Error("is needed.");
    } catch (error) {
      this.blame(field.name, `${field.label} ${error.message}`);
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

  blame(name, message) {
    this.#errors.set(name, message);
  }

  pardon(name) {
    this.#errors.delete(name);
    this.#errors.delete(WHOLE_FORM);
  }

  errorOf(name) {
    return this.#errors.get(name);
  }

  /** Once it is drawn: if the job that it was filled from blamed one of its fields, say so there. */
  showFailure() {
    const [{ failure }, element] = [this.draft, document.querySelector("form")];
    const name = placeOf(failure?.param, element);
    this.draft.failure = null;
    if (name === WHOLE_FORM) return;
    this.blame(name, reworded(failure, this.#labels));
    this.redraw();
    showFirstError(element);
  }

  /** The form's element. On a press, `send` gets what `request` has read, unless that found a mistake. */
  view({ label, request, send, buttons }, content) {
    const submit = async (event) => {
      event.preventDefault();
      if (this.busy) return;
      this.busy = event.submitter.value;
      this.#errors.clear();
      this.redraw();
      try {
        await Promise.all(this.draft.files.map((file) => file.uploaded));
        const body = request();
        if (!this.#errors.size) await send(body, this.busy);
      } catch (error) {
        this.blame(placeOf(error.param, event.target), reworded(error, this.#labels));
      }
      this.busy = null;
      this.redraw();
      showFirstError(event.target);
    };
    const button = ([value, text], index, all) =>
      html`<button
        value=${value}
        class=${index === all.length - 1 ? "primary" : ""}
        aria-disabled=${Boolean(this.busy)}
      >
        ${text}
      </button>`;
    return html`
      <form class="card" aria-label=${label} novalidate @submit=${submit}>
        ${content}
        <footer>
          ${notice("error", this.errorOf(WHOLE_FORM))}
          <div class="actions">
            <button type="button" class="quiet" @click=${() => this.#clear()}>Clear</button>
            ${Object.entries(buttons).map(button)}
          </div>
        </footer>
      </form>
    `;
  }

  /** Wraps whatever answers for these of the API's `names`. Its error is kept under the first. */
  place(names, content, kind = "") {
    const error = this.errorOf(names[0]);
    return html`
      <div class="place ${kind}" data-names=${names.join(" ")}>
        ${content} ${error ? html`<p class="mistake" role="alert">${error}</p>` : nothing}
      </div>
    `;
  }

  async #clear() {
    if (await this.draft.replace({}, CLEAR)) this.#errors.clear();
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

/** The nearest place on the form to `param`: `grader.input` is the grader's. */
function placeOf(param, element) {
  const places = [...element.querySelectorAll(".place")].map((place) => place.dataset.names.split(" "));
  for (const steps = fieldPath(param); steps.length; steps.pop()) {
    const names = places.find((names) => names.includes(steps.join(".")));
    if (names) return names[0];
  }
  return WHOLE_FORM;
}

function showFirstError(element) {
  const places = [...element.querySelectorAll(".place:has(> .mistake)")];
  for (const place of places) place.closest("details")?.setAttribute("open", "");
  places[0]?.querySelector("input, select, textarea").focus({ preventScroll: true });
  places[0]?.querySelector(":scope > .mistake").scrollIntoView({ block: "center" });
}
