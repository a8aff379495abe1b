// From the form to the body that both preview and create take, and back.

import { get, JOBS, pathOf } from "../api.js";
import { Draft } from "../forms/draft.js";
import { textsOf } from "../forms/form.js";
import { fieldPath } from "../forms/wording.js";
import { setAt, stringify, valueAt } from "../json.js";
import { fieldsOf, METHOD, OTHER } from "./fields.js";
import { readFiles, savedFilesOf } from "./files.js";
import { layoutOf } from "./layout.js";

export const jobDraft = () => Draft.named("job");

const within = (fields, place) => fields.filter((field) => field.within === place);

export function jobRequest(form) {
  const { method, hasLora, all: fields } = layoutOf(form);
  const hyperparameters = readHyperparameters(form, within(fields, "hyperparameters"));
  if (hasLora) hyperparameters.lora ??= {}; // with a rank of `auto`, nothing else asks for an adapter
  const settings = { ...form.readAll(within(fields, "method")), hyperparameters };
  return {
    ...form.readAll(within(fields, "job")),
    ...readFiles(form),
    method: { type: method, [method]: settings },
  };
}

/** The fields' values, added to the JSON's. Where both give one, they must agree. */
function readHyperparameters(form, fields) {
  const values = form.read(OTHER) ?? {};
  for (const field of fields.filter((field) => form.isSet(field))) {
    const value = form.read(field);
    if (form.errors.get(field.name)) continue;
    const [name, given] = givenAt(values, field.name);
    if (given === undefined) setAt(values, field.name, value);
    else if (name !== field.name || stringify(given ?? "auto") !== stringify(value ?? "auto")) {
      const mine = `${field.label} is ${form.text(field).trim()}`;
      form.errors.set(
        field.name,
        `${mine}, but “${OTHER.label}” sets ${name} to ${stringify(given)}. Keep one of them.`,
      );
    }
  }
  return values;
}

/** What the JSON says about `name`, as `[name, value]`. For `lora.rank`, `"lora": null` gives `["lora", null]`. */
function givenAt(values, name) {
  const [head] = name.split(".");
  return values[head]?.constructor === Object ? [name, valueAt(values, name)] : [head, values[head]];
}

/** An error about something that was given only as JSON belongs beside the JSON. */
export function withPlace(error, form) {
  const name = fieldPath(error.param).join(".");
  const hasField = layoutOf(form).all.some((field) => field.name === name && form.isSet(field));
  const isInJson = !hasField && name && valueAt(form.read(OTHER), name) !== undefined;
  return isInJson ? Object.assign(error, { param: OTHER.name }) : error;
}

/** Fill the form with a job's settings as they were asked for, so that what was `auto` still is. */
export async function editAgain(page, job) {
  const request = await get(pathOf(JOBS, job.id, "request"));
  const { type } = request.method;
  const { hyperparameters = {}, ...settings } = request.method[type];
  const fields = fieldsOf(type);
  const hasField = (name) => fields.some((field) => field.name.split(".")[0] === name);
  const rest = Object.entries(hyperparameters).filter(([name]) => !hasField(name));
  const texts = {
    [METHOD.name]: type,
    [OTHER.name]: rest.length ? OTHER.kind.write(Object.fromEntries(rest)) : "",
    ...textsOf(within(fields, "job"), request),
    ...textsOf(within(fields, "method"), settings),
    ...textsOf(within(fields, "hyperparameters"), hyperparameters),
  };
  if (await jobDraft().replace({ texts, files: savedFilesOf(request), failure: job.error }))
    page.leaveFor("#/new");
}
