// What has been entered in a form. It stays in the tab, for its project, through reloads and visits to other pages.

import { post } from "../api.js";
import { confirmed } from "../parts/confirm.js";
import { currentSession } from "../session.js";
import { DataFile } from "./data-file.js";

const REPLACE = {
  title: "Replace your draft?",
  text: "The form holds changes that you have not started yet.",
  verb: "Replace it",
};
const drafts = new Map(); // each stays one object, so that an upload goes on while its page is closed

export class Draft {
  texts; // by field
  files;
  failure; // an error to show beside its field when the form is next drawn
  onChange = () => {};
  #storageKey;
  #isUnsent;
  #idempotencyKey;

  static named(name) {
    const key = `megatune-draft/${currentSession().project}/${name}`;
    if (!drafts.has(key)) drafts.set(key, new Draft(key));
    return drafts.get(key);
  }

  constructor(storageKey) {
    this.#storageKey = storageKey;
    this.#fill(JSON.parse(sessionStorage.getItem(storageKey)) ?? {});
  }

  /** Changes with anything that would change the request. */
  get fingerprint() {
    return JSON.stringify([this.texts, this.files]);
  }

  set(key, text) {
    this.texts[key] = text;
    this.edited();
  }

  edited() {
    this.#isUnsent = true;
    this.#save();
    this.onChange();
  }

  newFile(saved) {
    return new DataFile(saved, { onEdit: () => this.edited(), onProgress: () => this.onChange() });
  }

  /** Take `{ texts, files, failure }` for the whole draft. Resolves to false if the user would rather keep theirs. */
  async replace(contents, question = REPLACE) {
    if (this.#isUnsent && !(await confirmed(question))) return false;
    this.#fill(contents);
    this.#save();
    return true;
  }

  /** POST `body` so that, however many replies are lost, pressing the button again makes nothing twice. */
  async create(path, body) {
    this.#idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
    this.#save();
    try {
      const created = await post(path, body, { "Idempotency-Key": this.#idempotencyKey });
      this.#idempotencyKey = null;
      this.#isUnsent = false;
      return created;
    } catch (error) {
      if (error.status === 0) error.message += " Try again: it will not be started twice.";
      if (error.code !== "idempotency_key_reused") throw error;
      this.#idempotencyKey = null;
      throw new Error(
        "Your earlier try was started after all, without your latest changes, and is in the list. " +
          "Press the button again to start this one as well.",
      );
    } finally {
      this.#save();
    }
  }

  #fill({ texts = {}, files = [], failure, isUnsent = false, idempotencyKey = null }) {
    this.texts = texts;
    this.files = files.map((saved) => this.newFile(saved));
    this.failure = failure;
    this.#isUnsent = isUnsent;
    this.#idempotencyKey = idempotencyKey;
  }

  #save() {
    const { texts, files } = this;
    const saved = { texts, files, isUnsent: this.#isUnsent, idempotencyKey: this.#idempotencyKey };
    sessionStorage.setItem(this.#storageKey, JSON.stringify(saved));
  }
}

addEventListener("beforeunload", (event) => {
  if ([...drafts.values()].some((draft) => draft.files.some((file) => file.isUploading)))
    event.preventDefault();
});
