import { FILES, get, getIfPresent, pathOf } from "../api.js";
import { upload } from "./upload.js";

const RETRY_MS = 2000;

/** A form's place for one data file: from choosing it, through its upload, to the fields that it turns out to have. */
export class DataFile {
  id = null;
  columns = null; // null until the user maps one
  repeat = null; // text, once it has a field
  stored = null; // the service's file object
  layout = null; // `{ fields, needs_columns }`
  local = null; // the browser's File, if it was chosen since the last reload
  encoding = ""; // as the user has named it, for `local`
  share = null; // of the upload that is done
  isUploading = false;
  problem = null;
  #turn = 0; // counts the files chosen, so that a slow answer about an earlier one is ignored
  #uploading; // a promise, as is the next
  #describing;
  #describedFor;
  #carriedColumns; // those mapped for an earlier file, which are dropped if this one lacks them
  #listeners;

  constructor(saved, listeners) {
    Object.assign(this, saved);
    this.#listeners = listeners;
  }

  toJSON() {
    const { id, columns, repeat } = this;
    return { id, columns, repeat };
  }

  get isChosen() {
    return Boolean(this.id || this.local);
  }

  /** Whether it has every field that `columns` names. Until its fields are known, it is taken to. */
  hasColumns(columns) {
    const isField = (name) => this.layout.fields.some((field) => field.name === name);
    return !this.layout || Object.values(columns).every(isField);
  }

  edit(changes) {
    Object.assign(this, changes);
    this.#listeners.onEdit();
  }

  /** Use a file that the service has already or, with null, none. */
  pick(id, local = null) {
    this.#turn += 1;
    this.#uploading = this.#describing = this.#describedFor = null;
    const columns = id || local ? this.columns : null;
    this.#carriedColumns = columns;
    this.edit({
      id,
      local,
      columns,
      stored: null,
      layout: null,
      problem: null,
      share: null,
      isUploading: Boolean(local),
    });
  }

  /** A file that is chosen again keeps the encoding that was named for it. */
  upload(local) {
    if (local.name !== this.local?.name)
      this.encoding = (local.name === this.stored?.filename && this.stored.encoding) || "";
    this.pick(null, local);
    const update = this.#updater();
    this.#uploading = upload(local, this.encoding.trim(), (share) => update({ share })).then(
      (stored) => {
        if (!update({ stored, isUploading: false })) return;
        this.edit({ id: stored.id });
      },
      (error) => update({ problem: error.message, isUploading: false }),
    );
  }

  /** It may have been deleted while the form was closed. */
  forgetDetails() {
    this.#describedFor = null;
  }

  /** Fetch the file's details and its fields as `method` reads them, unless they are known. */
  describe(method) {
    if (this.id && this.#describedFor !== method) this.#describing = this.#fetchDetails(method);
  }

  /** A request must wait for its id, and for its fields, which decide the columns that it takes over. */
  async settled() {
    await this.#uploading;
    await this.#describing;
  }

  async #fetchDetails(method) {
    this.#describedFor = method;
    const [path, update] = [pathOf(FILES, this.id), this.#updater()];
    try {
      const stored = await getIfPresent(path);
      update({ stored, problem: stored ? null : "This file has been deleted. Choose another." });
      const layout = stored && (await get(`${path}/fields`, { method }));
      if (this.#describedFor !== method || !update({ layout })) return;
      if (this.columns && this.columns === this.#carriedColumns && !this.hasColumns(this.columns))
        this.edit({ columns: null });
    } catch (error) {
      if (!error.isTransient) return update({ problem: error.message });
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      this.forgetDetails();
      update({}); // an open form is drawn again, and so asks again
    }
  }

  #updater() {
    const turn = this.#turn;
    return (changes) => {
      if (turn !== this.#turn) return false;
      Object.assign(this, changes);
      this.#listeners.onProgress();
      return true;
    };
  }
}
