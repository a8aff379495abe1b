import { get, jobPath } from "../api.js";
import * as format from "../format.js";
import { card, facts } from "../parts/card.js";
import { methodTitle } from "../parts/job-summary.js";

const MOST_FILES_NAMED = 10;
const fileLabels = new Map(); // by id; a stored file never changes

/** A job, with its files' names fetched too, for `settingsOf`. */
export async function fetchJob(id) {
  const job = await get(jobPath(id));
  for (const fileId of [...namedFiles(job).map((use) => use.file), job.validation_file]) {
    if (fileId && !fileLabels.has(fileId)) fileLabels.set(fileId, await labelOf(fileId));
  }
  return job;
}

const namedFiles = (job) =>
  job.training_files?.slice(0, MOST_FILES_NAMED) ?? [{ file: job.training_file, repeat: 1 }];

function trainingFilesOf(job) {
  const lines = namedFiles(job).map(
    ({ file, repeat }) => fileLabels.get(file) + (repeat === 1 ? "" : ` × ${repeat}`),
  );
  const more = (job.training_files?.length ?? 0) - MOST_FILES_NAMED;
  return [...lines, ...(more > 0 ? [`and ${more} more`] : [])].join("\n");
}

async function labelOf(fileId) {
  try {
    const file = await get(`files/${fileId}`);
    return `${file.filename} (${format.bytes(file.bytes)})`;
  } catch (error) {
    if (error.status !== 404) throw error;
    return `${fileId} (deleted)`;
  }
}

/** Everything that decides a job's result, as text, under the names that the API uses. */
export function settingsOf(job) {
  const { hyperparameters, grader, environment, teacher } = job.method[job.method.type];
  const settings = {
    model: job.model,
    method: methodTitle(job),
    teacher,
    training_file: trainingFilesOf(job),
    validation_file: fileLabels.get(job.validation_file),
    validation_split: job.validation_split,
    columns: job.columns,
    chat_template: job.chat_template,
    new_tokens: job.new_tokens,
    seed: job.seed,
    ...hyperparameters,
    grader,
    environment: environment?.source,
  };
  const texts = Object.entries(settings).map(([name, value]) => [name, asText(value)]);
  return Object.fromEntries(texts.filter(([, text]) => text));
}

function asText(value) {
  if (value == null || value === "auto") return "";
  if (typeof value !== "object") return String(value);
  if (Array.isArray(value)) return value.map(asText).join(", ");
  const parts = Object.entries(value).filter(([, inner]) => asText(inner));
  return parts.map(([name, inner]) => `${name}: ${asText(inner)}`).join("\n");
}

export const settingsCard = (job) =>
  card("Settings", facts({ ...settingsOf(job), metadata: asText(job.metadata) || null }));
