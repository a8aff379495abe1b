// JSON in which whole numbers keep every digit. A seed may have 19, and a JavaScript number holds about 16.

const WHOLE = /^-?\d+$/;

export const parse = (text) =>
  JSON.parse(text, (_key, value, context) => {
    const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value) && WHOLE.test(context.source);
    return isRounded ? BigInt(context.source) : value;
  });

export const stringify = (value, indent) =>
  JSON.stringify(value, (_key, inner) => (typeof inner === "bigint" ? JSON.rawJSON(inner) : inner), indent);

/** The value at a dotted path, such as `lora.rank`. */
export const valueAt = (object, path) => path.split(".").reduce((inner, key) => inner?.[key], object);

export function setAt(object, path, value) {
  const keys = path.split(".");
  const last = keys.pop();
  keys.reduce((inner, key) => (inner[key] ??= {}), object)[last] = value;
}
