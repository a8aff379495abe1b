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
  #choiceCount = 0; // lets a slow answer about a file that was chosen earlier be ignored
  #uploading; // a promise
  #describing; // a promise
  #describedFor; // the method that `layout` was fetched for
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

  /** Whether it has every field that `columns` names. True until its fields are known. */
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
    this.#choiceCount += 1;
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

  /** Have `describe` fetch again: the file may have been deleted while the form was closed. */
  forgetDetails() {
    this.#describedFor = null;
  }

  /** Fetch the file's details and its fields as `method` reads them, unless they are known. */
  describe(method) {
    if (this.id && this.#describedFor !== method) this.#describing = this.#fetchDetails(method);
  }

  /** Wait for the file's id, and for its fields, which decide whether it shares the first file's columns. */
  async settled() {
    await this.#uploading;
    await this.#describing;
  }

  async #fetchDetails(method) {
    this.#describedFor = method;
    const path = pathOf(FILES, this.id);
    const update = this.#updater();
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

  /** A function that applies changes and returns true, unless another file has been chosen since. */
  #updater() {
    const choice = this.#choiceCount;
    return (changes) => {
      if (choice !== this.#choiceCount) return false;
      Object.assign(this, changes);
      this.#listeners.onProgress();
      return true;
    };
  }
}
