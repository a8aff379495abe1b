import { FILES, get, getIfPresent, pathOf } from "../api.js";
import { upload } from "./upload.js";

/** A form's place for one data file: from choosing it, through its upload, to the fields that it turns out to have. */
export class DataFile {
  id = null;
  columns = null; // null until the user maps one
  repeat = "";
  stored = null; // the service's file object
  layout = null; // `{ fields, needs_columns }`
  local = null; // the browser's File, if it was chosen since the last reload
  encoding = ""; // as the user has named it, for `local`
  share = null; // of the upload that is done
  isUploading = false;
  uploaded = null; // a promise
  problem = null;
  #turn = 0; // counts the files chosen, so that a slow answer about an earlier one is ignored
  #describedFor;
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

  edit(changes) {
    Object.assign(this, changes);
    this.#listeners.onEdit();
  }

  /** Use a file that the service has already or, with null, none. */
  pick(id, local = null) {
    this.#turn += 1;
    this.#describedFor = null;
    const columns = id || local ? this.columns : null;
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

  upload(local, encoding = "") {
    this.encoding = encoding;
    this.pick(null, local);
    const update = this.#updater();
    this.uploaded = upload(local, encoding.trim(), (share) => update({ share })).then(
      (stored) => {
        if (!update({ stored, isUploading: false })) return;
        this.edit({ id: stored.id });
        this.#listeners.onUpload(stored);
      },
      (error) => update({ problem: error.message, isUploading: false }),
    );
  }

  /** It may have been deleted while the form was closed. */
  forgetDetails() {
    this.#describedFor = null;
  }

  /** Fetch the file's details and its fields as `method` reads them, unless they are known. */
  async describe(method) {
    if (!this.id || this.#describedFor === method) return;
    this.#describedFor = method;
    const [path, update] = [pathOf(FILES, this.id), this.#updater()];
    try {
      const stored = await getIfPresent(path);
      update({ stored, problem: stored ? null : "This file has been deleted. Choose another." });
      const layout = stored && (await get(`${path}/fields`, { method }));
      if (this.#describedFor === method) update({ layout });
    } catch (error) {
      if (error.isTransient)
        this.forgetDetails(); // the next drawing asks again
      else update({ problem: error.message });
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
