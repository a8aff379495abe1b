// Which fields the form shows now, and what each says while it is empty. Only those that are shown are sent.

import { valueAt } from "../json.js";
import { METHODS } from "../methods.js";
import {
  COMMON,
  ENVIRONMENT,
  LORA,
  METHOD,
  MODEL,
  neededBy,
  OTHER,
  ownedBy,
  RANK,
  SECTIONS,
  SPLIT,
} from "./fields.js";
import { filesOf } from "./files.js";

export function layoutOf(form) {
  const method = form.text(METHOD);
  const other = otherHyperparameters(form);
  const own = ownedBy(method);
  const current = (name) => form.text(own.find((field) => field.name === name)) || other[name];
  const hasLora = Boolean(form.isSet(RANK) || other.lora);

  const withDefault = (field) => {
    if (!field.setting) return field;
    // A default may depend on another setting, as DPO's beta does on its loss.
    const match = field.setting.default_with.find(([name, value]) => current(name) === value);
    const [, , defaultValue = field.setting.default] = match ?? [];
    const isChosenLater = field.name === "max_turns" && form.isSet(ENVIRONMENT);
    return { ...field, placeholder: isChosenLater ? "auto" : shown(field, defaultValue) };
  };
  const applies = ({ setting }) => {
    if (!setting?.needs) return true;
    const [name, value] = setting.needs;
    return current(name) === value;
  };
  const withOther = (field) => {
    const given = field.within === "hyperparameters" ? valueAt(other, field.name) : undefined;
    return given == null ? field : { ...field, placeholder: `${shown(field, given)}, from the JSON` };
  };
  const rank = {
    ...RANK,
    ...(hasLora
      ? { placeholder: "auto", hint: "An adapter trains." }
      : { hint: "Empty: every weight trains." }),
  };
  const sections = {
    [METHODS[method].title]: own.filter(applies).map(withDefault),
    LoRA: hasLora ? LORA : [],
    ...SECTIONS,
  };

  const layout = {
    method,
    hasLora,
    first: [MODEL, { ...METHOD, hint: METHODS[method].summary }, ...neededBy(method)],
    split: filesOf(form.draft).validation.isChosen ? [] : [SPLIT],
    common: COMMON.map((field) => withOther(field === RANK ? rank : field)),
    sections: Object.entries(sections).map(([title, fields]) => ({ title, fields: fields.map(withOther) })),
  };
  const folded = layout.sections.flatMap((section) => section.fields);
  return { ...layout, folded, all: [...layout.first, ...layout.split, ...layout.common, ...folded] };
}

const shown = ({ kind }, value) => kind.options?.[value] ?? String(value);

/** While it is being typed it is not yet JSON, and counts as empty. */
function otherHyperparameters(form) {
  try {
    return OTHER.kind.read(form.text(OTHER)) ?? {};
  } catch {
    return {};
  }
}
