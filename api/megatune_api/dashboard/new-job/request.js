// From the form's fields to the body that both preview and create take.

import { METHODS } from "../methods.js";

const NUMBERS = ["n_epochs", "max_steps", "batch_size", "learning_rate", "max_seq_len"];
const BOOLEANS = { true: true, false: false };

/** A mistake that the browser can see for itself. Like an `ApiError`, it names the field in `param`. */
const mistake = (param, message) => Object.assign(new Error(message), { param });

export function jobRequest(form, files) {
  const text = (name) => form.elements[name]?.value.trim() || undefined;

  function number(name) {
    if (text(name) === undefined || text(name) === "auto") return undefined;
    if (!Number.isFinite(Number(text(name))))
      throw mistake(name, `${name} must be a number, not ${text(name)}.`);
    return Number(text(name));
  }

  function object(name) {
    try {
      const value = text(name) && JSON.parse(text(name));
      if (value === undefined || value?.constructor === Object) return value;
    } catch (error) {
      throw mistake(name, `${name} is not JSON: ${error.message}`);
    }
    throw mistake(name, `${name} must be a JSON object, in braces.`);
  }

  for (const [name, file] of Object.entries(files)) {
    if (file.problem) throw mistake(name, `${file.name} cannot be used. Choose another file.`);
  }
  if (!files.training_file) throw mistake("training_file", "Choose a training file.");

  const type = text("method");
  const hyperparameters = Object.fromEntries(NUMBERS.map((name) => [name, number(name)]));
  const readers = { number, string: text, boolean: (name) => BOOLEANS[text(name)] ?? text(name) };
  for (const [name, fallback] of Object.entries(METHODS[type].hyperparameters))
    hyperparameters[name] = readers[typeof fallback](name);
  Object.assign(hyperparameters, object("hyperparameters"));
  if (number("rank") !== undefined) hyperparameters.lora = { ...hyperparameters.lora, rank: number("rank") };
  const environment = text("environment") && { source: form.elements.environment.value };
  const settings = { hyperparameters, grader: object("grader"), environment, teacher: text("teacher") };
  return {
    model: text("model"),
    training_file: files.training_file.id,
    validation_file: files.validation_file?.id,
    method: { type, [type]: settings },
    columns: object("columns"),
    suffix: text("suffix"),
    seed: number("seed"),
  };
}
