// The service's messages use the API's names for settings. The dashboard shows them under its own labels.

const METHOD_PREFIX = /^method\.\w+\.(hyperparameters\.)?/;
// Quotations and files' names are the user's own text. They are matched so that they can be left whole.
const QUOTED_OR_NAME = /"[^"\n]*"|(?<!\w)'[^'\n]*'|[\w/-]+(\.[\w/-]+)*/g;

/** `method.dpo.hyperparameters.lora.rank` is `["lora", "rank"]`. */
export const fieldPath = (param) => param?.replace(METHOD_PREFIX, "").match(/[^.[\]]+/g) ?? [];

/**
 * An error's message with the API's names replaced by their `labels`: `learning_rate` becomes “Learning rate”.
 * A name that is also a plain word, such as `seed`, is replaced only where it opens a message about that field.
 */
export function reworded({ message, param }, labels) {
  return message.replace(QUOTED_OR_NAME, (found, _, offset) => {
    const name = found.replace(METHOD_PREFIX, "");
    const isSubject = offset === 0 && name === fieldPath(param).join(".");
    if (Object.hasOwn(labels, name) && (isSubject || /[._]/.test(found))) return `“${labels[name]}”`;
    const [head, ...inner] = name.split(".");
    return isSubject && Object.hasOwn(labels, head) ? `“${labels[head]}”, at ${inner.join(".")}` : name;
  });
}
