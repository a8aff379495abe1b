// The fields of an export, from the form to the request and back.

import { DEFAULT_QUANTIZATION, QUANTIZATIONS } from "../choices.js";
import { Draft } from "../forms/draft.js";
import { labelsOf, textsOf } from "../forms/form.js";
import { choice, flag, word } from "../forms/kinds.js";
import { PRIORITY } from "../forms/shared-fields.js";
import { FORMATS } from "./summary.js";

const TITLES = Object.fromEntries(Object.entries(FORMATS).map(([name, { title }]) => [name, title]));
const FORMAT = {
  name: "format",
  label: "Format",
  kind: choice(TITLES),
  initial: "gguf",
  decidesOthers: true,
};
const QUANTIZATION = {
  name: "quantization",
  label: "Quantization",
  kind: choice(QUANTIZATIONS),
  initial: DEFAULT_QUANTIZATION,
  hint: "From the largest to the smallest. A coarse one can round much of a fine-tune away.",
};
const REPO = {
  name: "push_to_hub.repo",
  label: "Push to Hugging Face",
  kind: word,
  placeholder: "my-org/my-model",
  hint: "The repository. Leave it empty to push nothing.",
  aliases: ["push_to_hub"],
};
const PRIVATE = { name: "push_to_hub.private", label: "Private repository", kind: flag, initial: "true" };
const FIELDS = [FORMAT, QUANTIZATION, REPO, PRIVATE, PRIORITY];

export const LABELS = labelsOf(FIELDS);

export const exportDraft = (checkpointId) => Draft.named(`export/${checkpointId}`);

/** Those that apply, given what is chosen so far. */
export function exportFields(form) {
  const format = form.text(FORMAT);
  return [
    { ...FORMAT, hint: FORMATS[format].purpose },
    ...(format === "gguf" ? [QUANTIZATION] : []),
    { ...REPO, required: format === "as_is" },
    ...(form.isSet(REPO) ? [PRIVATE] : []),
    PRIORITY,
  ];
}

export async function exportAgain(page, earlier) {
  const id = earlier.source_checkpoint_id;
  if (await exportDraft(id).replace({ texts: textsOf(FIELDS, earlier), failure: earlier.error }))
    page.leaveFor(`#/exports/new/${id}`);
}
