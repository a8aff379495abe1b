import { FILES, get, pathOf, post, remove } from "../api.js";

const PART_BYTES = 16 * 2 ** 20;
const PURPOSE = "fine-tune";
const POLL_MS = 300;

/** Upload a file and return the service's object for it, once its syntax is found sound. `encoding` may be empty. */
export async function upload(file, encoding, onProgress) {
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw new Error(`${file.name} cannot be read, or has changed since it was chosen. Choose it again.`);
    });
  const settings = { purpose: PURPOSE, ...(encoding && { encoding }) };
  let stored = await (file.size > PART_BYTES
    ? sendInParts(file, settings, onProgress)
    : post(FILES, form({ ...settings, file })));
  while (stored.status === "uploaded") {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    stored = await get(pathOf(FILES, stored.id));
  }
  if (stored.status !== "error") return stored;
  await remove(pathOf(FILES, stored.id));
  throw new Error(stored.status_details);
}

function form(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return body;
}

async function sendInParts(file, settings, onProgress) {
  const details = {
    ...settings,
    filename: file.name,
    bytes: file.size,
    mime_type: "application/octet-stream",
  };
  const path = `uploads/${(await post("uploads", details)).id}`;
  const part_ids = [];
  for (let start = 0; start < file.size; start += PART_BYTES) {
    onProgress(start / file.size);
    part_ids.push((await post(`${path}/parts`, form({ data: file.slice(start, start + PART_BYTES) }))).id);
  }
  return (await post(`${path}/complete`, { part_ids })).file;
}
