// How a data file is named where only its id is given. One that has not been fetched goes by that id.

import { FILES, getIfPresent, pathOf } from "../api.js";
import * as format from "../format.js";

const files = new Map(); // by id, with null for a deleted one

addEventListener("hashchange", () => files.clear()); // a stored file never changes, but it may be deleted

export async function fetchFileDetails(ids) {
  for (const id of ids) {
    if (id && !files.has(id)) files.set(id, await getIfPresent(pathOf(FILES, id)));
  }
}

export const fileName = (id) => files.get(id)?.filename ?? (files.has(id) ? `${id} (deleted)` : id);

/** Two files get the same label only if they have the same content. */
export function fileLabel(id) {
  if (!files.get(id)) return fileName(id);
  const { filename, bytes, sha256, encoding } = files.get(id);
  const details = [format.bytes(bytes), encoding, sha256 ? `SHA-256 ${sha256.slice(0, 10)}` : id];
  return `${filename} (${details.filter(Boolean).join(", ")})`;
}
