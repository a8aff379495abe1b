// The kinds of field. Each reads typed text as the value that the API takes, and writes such a value back as text.
// `read` is never given blank text. It returns undefined for "leave it to the service". The message of an error that
// it throws is shown after the field's label, as in "Epochs must be a number".

import * as json from "../json.js";

const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;

const isAuto = (text) => text.trim().toLowerCase() === "auto";

function readNumber(typed) {
  const text = typed.trim();
  if (isAuto(text)) return undefined;
  if (DECIMAL.test(text) && Number.isFinite(Number(text))) return Number(text);
  // "1,500" is a thousand and a half in some countries, and one and a half in others.
  throw new Error(`must be a number${text.includes(",") ? " with no comma" : ""}, not "${text}".`);
}

function readWhole(text) {
  const value = readNumber(text);
  if (value === undefined || Number.isSafeInteger(value)) return value;
  if (/^[+-]?\d+$/.test(text.trim())) return BigInt(text);
  throw new Error(`must be a whole number, not "${text.trim()}".`);
}

const jsonKind = (type, wanted) => ({
  isLong: true,
  write: (value) => json.stringify(value, 2),
  read(text) {
    if (isAuto(text)) return undefined;
    let value;
    try {
      value = json.parse(text);
    } catch (error) {
      throw new Error(`is not JSON: ${error.message}.`);
    }
    if (value?.constructor !== type) throw new Error(`must be a JSON ${wanted}.`);
    return value;
  },
});

/** `options` are the values, or a map from each to its title. */
export const choice = (options) => ({
  options: Array.isArray(options) ? Object.fromEntries(options.map((option) => [option, option])) : options,
  read: String,
  write: String,
});

export const word = { read: (text) => text.trim(), write: String };
export const number = { read: readNumber, write: String };
export const whole = { read: readWhole, write: String };
export const flag = { ...choice({ true: "Yes", false: "No" }), read: (text) => text === "true" };
export const names = {
  read: (text) => (isAuto(text) ? undefined : text.split(/[\s,]+/).filter(Boolean)),
  write: (value) => value.join(", "),
};
export const source = { isLong: true, read: String, write: String };
export const object = jsonKind(Object, "object, in braces");
export const list = jsonKind(Array, "list, in square brackets");
