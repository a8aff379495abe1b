// Every setting of a job, with the label that it has wherever the dashboard shows it.

import { BASE_PRECISIONS, SCHEDULES, STATE_LAYOUTS } from "../choices.js"; // the service generates this module
import * as format from "../format.js";
import { labelsOf } from "../forms/form.js";
import { choice, flag, list, names, number, object, source, whole, word } from "../forms/kinds.js";
import { FIRST_GRADER, GRADER, PRIORITY } from "../forms/shared-fields.js";
import { METHODS } from "../methods.js";

// `within` says where in the request a field's value goes: its top, the method's settings, or their hyperparameters.
const fieldWithin = (within) => (name, label, kind, placeholder, more) => ({
  within,
  name,
  label,
  kind,
  placeholder,
  ...more,
});
const ofJob = fieldWithin("job");
const ofMethod = fieldWithin("method");
const tuning = fieldWithin("hyperparameters");

const TITLES = Object.fromEntries(Object.entries(METHODS).map(([type, { title }]) => [type, title]));
const TRACKERS = {
  "Weights & Biases": [{ type: "wandb", wandb: { project: "megatune" } }],
  MLflow: [{ type: "mlflow", mlflow: { experiment: "megatune" } }],
};

export const MODEL = ofJob("model", "Base model", word, "HuggingFaceTB/SmolLM2-135M-Instruct", {
  required: true,
  list: "models",
  hint: "A Hugging Face id, a local model, or an earlier job's ft: name.",
});
export const METHOD = {
  name: "method",
  label: "Method",
  kind: choice(TITLES),
  initial: Object.keys(METHODS)[0],
  decidesOthers: true,
};
export const SPLIT = ofJob(
  "validation_split",
  "Share held out",
  number,
  "none; or 0.1 of the rows, to validate on",
);
export const RANK = tuning("lora.rank", "LoRA rank", whole, "none");
export const OTHER = {
  name: "hyperparameters",
  label: "Other hyperparameters",
  kind: object,
  placeholder: '{"learning_rate_multiplier": 2}',
  hint: "As JSON, under the API's names.",
};
const TEACHER = ofMethod("teacher", "Teacher", word, undefined, { required: true, list: "models" });
const JOB_GRADER = { ...GRADER, within: "method", required: true, initial: FIRST_GRADER };
export const ENVIRONMENT = ofMethod(
  "environment.source",
  "Environment",
  source,
  "def call(name, arguments, item, state): …",
  {
    hint: "Python that answers the model's tool calls.",
  },
);

export const COMMON = [
  tuning("n_epochs", "Epochs", whole, "auto"),
  tuning("batch_size", "Batch size", whole, "auto"),
  tuning("learning_rate", "Learning rate", number, "auto"),
  RANK,
  ofJob("suffix", "Name", word, "optional", { isWide: true }),
];
export const LORA = [
  tuning("lora.alpha", "LoRA alpha", number, "twice the rank"),
  tuning("lora.dropout", "LoRA dropout", number, "0"),
  tuning(
    "lora.base_precision",
    "Frozen weights",
    choice(BASE_PRECISIONS.filter((name) => name !== "auto")),
    "As stored",
  ),
  tuning("lora.merge", "Merge at the end", flag, "No"),
  tuning("lora.experts", "Adapt experts too", flag, "No"),
  tuning("lora.target_modules", "Adapted modules", names, "all; or q_proj, v_proj"),
  tuning("lora.train_tokens", "Tokens that train too", list, 'auto; or ["<|im_end|>"]'),
];
export const SECTIONS = {
  Training: [
    tuning("max_steps", "Most steps", whole, "auto"),
    tuning("max_seq_len", "Longest row", whole, "auto", { hint: "In tokens." }),
    tuning("lr_schedule", "Schedule", choice(SCHEDULES), "auto"),
    tuning("warmup_ratio", "Warm-up share", number, "auto"),
    tuning("weight_decay", "Weight decay", number, "auto"),
    tuning("max_grad_norm", "Gradient clipping", number, "auto"),
    tuning("optimizer_state", "Optimizer state", choice(STATE_LAYOUTS), "auto"),
    ofJob("seed", "Seed", whole, "random"),
  ],
  "Validation and checkpoints": [
    tuning("keep_best", "Keep the best model", flag, "auto"),
    tuning("early_stopping_patience", "Stop early after", whole, "never", {
      hint: "Validations with no new best.",
    }),
    tuning("eval_interval", "Steps between validations", whole, "auto"),
    tuning("eval_samples", "Sample replies", whole, "auto"),
    tuning("checkpoint_interval", "Steps between checkpoints", whole, "auto"),
    tuning("resumable", "Can be resumed", flag, "Yes"),
  ],
  Tokenizer: [
    ofJob("chat_template", "Chat template", source, "the model's own; or Jinja"),
    ofJob("new_tokens", "New tokens", list, '["<search>", "</search>"]'),
  ],
  "Queue and records": [
    { ...PRIORITY, within: "job" },
    ofJob("integrations", "Trackers", list, "none", { examples: TRACKERS }),
    ofJob("metadata", "Metadata", object, '{"team": "search"}'),
  ],
};

// A method describes its own hyperparameters. One that is not listed here is labelled by its name.
const OWN_LABELS = {
  sft_weight: "Weight of the supervised loss",
  max_new_tokens: "Longest reply",
  max_turns: "Most turns",
  mask_truncated: "Ignore cut-off replies",
};
const KINDS = { int: whole, float: number, bool: flag, str: word };

/** The fields that `method` must be given. */
export function neededBy(method) {
  const { takes_grader, takes_teacher } = METHODS[method];
  return [...(takes_grader ? [JOB_GRADER] : []), ...(takes_teacher ? [TEACHER] : [])];
}

/** The fields that only `method` has. A draft keeps each under its method's name, since DPO's beta is not KTO's. */
export function ownedBy(method) {
  const own = Object.entries(METHODS[method].hyperparameters).map(([name, setting]) => {
    const kind = setting.choices.length ? choice(setting.choices) : KINDS[setting.type];
    return tuning(name, OWN_LABELS[name] ?? format.sentence(name), kind, undefined, {
      key: `${method}.${name}`,
      setting,
    });
  });
  return METHODS[method].takes_grader ? [...own, ENVIRONMENT] : own;
}

/** All that a job of `method` can have, in the order in which they are shown. */
export const fieldsOf = (method) => [
  MODEL,
  ...neededBy(method),
  SPLIT,
  ...COMMON,
  ...ownedBy(method),
  ...LORA,
  ...Object.values(SECTIONS).flat(),
];

/** By the API's names. */
export const LABELS = {
  ...labelsOf(Object.keys(METHODS).flatMap(fieldsOf)),
  method: METHOD.label,
  model_revision: "Model's commit",
  training_file: "Training file",
  validation_file: "Validation file",
  columns: "Columns",
  learning_rate_multiplier: "Learning rate multiplier",
};
