// Settings as text, to read and to compare.

import { html } from "../html.js";
import { card, facts } from "./card.js";

const LONGEST_UNFOLDED = 160;
const MOST_LINES_UNFOLDED = 5;

/** Leaves out what is empty. */
export function asTexts(settings) {
  const texts = Object.entries(settings).map(([label, value]) => [label, asText(value)]);
  return Object.fromEntries(texts.filter(([, text]) => text));
}

export function asText(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value !== "object" || value === null) return String(value ?? "");
  if (Array.isArray(value))
    return value.map(asText).join(value.some((inner) => typeof inner === "object") ? "\n" : ", ");
  const line = ([name, text]) =>
    text.includes("\n") ? `${name}:\n${text.replace(/^/gm, "  ")}` : `${name}: ${text}`;
  return Object.entries(asTexts(value)).map(line).join("\n");
}

/** A long text shows its start, and opens on a click. */
export function foldedIfLong(text) {
  if (text.length <= LONGEST_UNFOLDED && text.split("\n").length <= MOST_LINES_UNFOLDED) return text;
  const start = text.slice(0, LONGEST_UNFOLDED / 4).replace(/\s+/g, " ");
  return html`<details class="long-text">
    <summary>${start}…</summary>
    <div>${text}</div>
  </details>`;
}

/** `settings` are by label. */
export function settingsCard(settings) {
  const texts = Object.entries(asTexts(settings)).map(([label, text]) => [label, foldedIfLong(text)]);
  return card("Settings", facts(Object.fromEntries(texts)));
}
