import { get, JOBS, pathOf } from "../api.js";
import * as format from "../format.js";
import { LABELS } from "../new-job/fields.js";
import { fetchFileDetails, fileLabel } from "../parts/file-labels.js";
import { methodTitle } from "../parts/job-summary.js";
import { asText, asTexts, settingsCard } from "../parts/settings.js";

const MOST_FILES_NAMED = 10;

const trainingFiles = (job) => job.training_files ?? [{ file: job.training_file, repeat: 1 }];

/** A job, with its files' names fetched too, for `settingsOf`. */
export async function fetchJob(id) {
  const job = await get(pathOf(JOBS, id));
  const named = trainingFiles(job).slice(0, MOST_FILES_NAMED);
  await fetchFileDetails([...named.map((use) => use.file), job.validation_file]);
  return job;
}

function fileUse({ file, repeat, columns }) {
  const mapping = asText(columns).replaceAll("\n", ", ");
  return `${fileLabel(file)}${repeat === 1 ? "" : ` × ${repeat}`}${mapping && `, with ${mapping}`}`;
}

/** Everything that decides a job's result, as text, by label. */
export function settingsOf(job) {
  const { hyperparameters, grader, environment, teacher } = job.method[job.method.type];
  const { lora, ...others } = hyperparameters;
  const ofLora = Object.entries(lora ?? {}).map(([name, value]) => [`lora.${name}`, value]);
  const settled = [...Object.entries(others), ...ofLora].filter(([, value]) => value !== "auto");
  const settings = {
    model: job.model,
    model_revision: job.model_revision,
    method: methodTitle(job),
    teacher,
    training_file: trainingFiles(job).map(fileUse).join("\n"),
    validation_file: fileLabel(job.validation_file),
    validation_split: job.validation_split,
    columns: job.columns,
    chat_template: job.chat_template,
    new_tokens: job.new_tokens,
    seed: job.seed,
    ...Object.fromEntries(settled),
    grader,
    "environment.source": environment?.source,
  };
  const labelled = Object.entries(settings).map(([name, value]) => [
    LABELS[name] ?? format.sentence(name),
    value,
  ]);
  return asTexts(Object.fromEntries(labelled));
}

export const jobSettingsCard = (job) =>
  settingsCard({
    ...settingsOf(job),
    [LABELS.priority]: job.priority || null,
    [LABELS.integrations]: job.integrations,
    [LABELS.metadata]: job.metadata,
  });
