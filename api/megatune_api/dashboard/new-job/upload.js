import { get, post, remove } from "../api.js";

const PART_BYTES = 16 * 2 ** 20;
const PURPOSE = "fine-tune";
const POLL_MS = 300;

/** Upload a file and return its id, once the service has found its syntax sound. */
export async function upload(file, onProgress) {
  let stored = await (file.size > PART_BYTES ? sendInParts(file, onProgress) : sendWhole(file));
  while (stored.status === "uploaded") {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    stored = await get(`files/${stored.id}`);
  }
  if (stored.status !== "error") return stored.id;
  await remove(`files/${stored.id}`);
  throw new Error(stored.status_details);
}

function form(fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return body;
}

const sendWhole = (file) => post("files", form({ purpose: PURPOSE, file }));

async function sendInParts(file, onProgress) {
  const details = {
    filename: file.name,
    bytes: file.size,
    purpose: PURPOSE,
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
