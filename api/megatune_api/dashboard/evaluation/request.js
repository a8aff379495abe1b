// The fields of an evaluation, from the form to the request, and the ways in which other pages fill that form.

import { Draft } from "../forms/draft.js";
import { readFile } from "../forms/file-field.js";
import { labelsOf, textsOf } from "../forms/form.js";
import { number, whole, word } from "../forms/kinds.js";
import { GRADER, PRIORITY } from "../forms/shared-fields.js";
import { METHODS } from "../methods.js";
import { letterOf } from "./results.js";

const MOST_MODELS = 16;

export const OPTIONAL_GRADER = {
  ...GRADER,
  placeholder: "none",
  hint: "With none, a reply earns 1 if it equals the row's own.",
};
export const COMMON = [
  { name: "limit", label: "Only the first rows", kind: whole, placeholder: "all" },
  { name: "max_new_tokens", label: "Longest reply", kind: whole, placeholder: "256", hint: "In tokens." },
];
export const FOLDED = [
  { name: "temperature", label: "Temperature", kind: number, placeholder: "0" },
  { name: "seed", label: "Seed", kind: whole, placeholder: "0" },
  PRIORITY,
];
export const FIELDS = [OPTIONAL_GRADER, ...COMMON, ...FOLDED];
export const LABELS = { ...labelsOf(FIELDS), models: "Models", file: "File", columns: "Columns" };

const MODELS = Array.from({ length: MOST_MODELS }, (_, index) => ({
  name: `models.${index}`,
  label: `Model ${letterOf(index)}`,
  kind: word,
  list: "models",
  required: index === 0,
  placeholder: index ? "optional" : "the one that the others are compared with",
}));

export const evaluationDraft = () => Draft.named("evaluation");

/** The fields that are filled in, and an empty one for the next model. There are at least two. */
export function modelFields(form) {
  const filled = MODELS.findLastIndex((field) => form.text(field)) + 1;
  return MODELS.slice(0, Math.max(filled + 1, 2));
}

export const fileOf = (draft) => (draft.files[0] ??= draft.newFile());

export function evaluationRequest(form) {
  const file = fileOf(form.draft);
  return {
    models: modelFields(form)
      .map((field) => form.read(field))
      .filter(Boolean),
    file: readFile(form, file, "file", { required: true }),
    columns: file.columns,
    ...form.readAll(FIELDS),
  };
}

/** Open the form with these settings, which may be an earlier evaluation's. */
export async function evaluate(page, settings) {
  const contents = {
    texts: textsOf([...MODELS, ...FIELDS], settings),
    files: [{ id: settings.file, columns: settings.columns }],
    failure: settings.error,
  };
  if (await evaluationDraft().replace(contents)) page.leaveFor("#/evaluations/new");
}

/** Open the form to compare `checkpoints` with the job's base model, on its validation file and with its grader. */
export function evaluateCheckpoints(page, job, checkpoints) {
  const isReadable = ["demonstrations", "prompts"].includes(METHODS[job.method.type].data); // not pairs or labels
  return evaluate(page, {
    models: [job.model, ...checkpoints.map((checkpoint) => checkpoint.fine_tuned_model_checkpoint)],
    file: isReadable ? job.validation_file : null,
    columns: isReadable ? job.columns : null,
    grader: job.method[job.method.type].grader,
  });
}
