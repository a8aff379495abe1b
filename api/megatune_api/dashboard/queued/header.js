// The top of the page of a job, an evaluation or an export, with the buttons of their shared lifecycle.

import { post, remove } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { confirmed } from "../parts/confirm.js";
import { isActive, statusBadge } from "./status.js";

// These blame a machine or a server. After any other failure, the same settings would most likely fail the same way.
const TRANSIENT_FAULTS = [
  "crashed",
  "killed",
  "stalled",
  "worker_lost",
  "worker_error",
  "internal_error",
  "download_failed",
  "judge_unavailable",
  "disk_full",
  "storage_error",
];

/** Whether it has failed in a way that calls for other settings, and not for another try. */
const needsEditing = (item) => item.status === "failed" && !TRANSIENT_FAULTS.includes(item.error.code);

export const header = (item, { title, subtitle, buttons }) => html`
  <header class="page-header">
    <div>
      <div class="title">
        <h1>${title}</h1>
        ${statusBadge(item)}
      </div>
      <p class="muted">${subtitle} · <code>${item.id}</code></p>
    </div>
    <div class="actions">${buttons}</div>
  </header>
`;

export const button = (label, onClick, isMain = false) =>
  html`<button class=${isMain ? "primary" : ""} @click=${onClick}>${label}</button>`;

/**
 * Pause and Resume share one element, as do Cancel and Delete, so that the keyboard's focus stays when they swap.
 * `holds` says what deleting would destroy, `list` is where to go afterwards, and `editAgain` fills its form.
 */
export function lifecycleButtons(item, act, { path, noun, holds, list, editAgain, canPause = true }) {
  const order = (verb) => act(() => post(`${path}/${verb}`));
  const cancel = act(async () => {
    const text = "It cannot be resumed. What it has saved is kept.";
    if (await confirmed({ title: `Cancel this ${noun}?`, text, verb: `Cancel ${noun}` }))
      await post(`${path}/cancel`);
  });
  const erase = act(async () => {
    const text = `${holds} will be gone for good. That frees ${format.bytes(item.bytes)}.`;
    if (!(await confirmed({ title: `Delete this ${noun}?`, text, verb: `Delete ${noun}` }))) return;
    await remove(path);
    location.replace(list);
  });
  const isStopped = ["paused", "failed"].includes(item.status);
  const isPausable = isActive(item) && (item.status !== "running" || canPause);
  const pause = isPausable ? button("Pause", order("pause")) : nothing;
  return [
    isStopped ? button("Resume", order("resume"), !needsEditing(item)) : pause,
    isActive(item) || item.status === "paused" ? button("Cancel", cancel) : button("Delete", erase),
    button("Edit and run again", act(editAgain), needsEditing(item)),
  ];
}
