import { CHECKPOINTS, download, FILES, pathOf, remove } from "../api.js";
import { evaluateCheckpoints } from "../evaluation/request.js";
import * as format from "../format.js";
import { html, nothing, repeat } from "../html.js";
import { METHODS } from "../methods.js";
import { card } from "../parts/card.js";
import { downloadArchive, fetchFiles, fileList } from "../parts/checkpoint-files.js";
import { confirmed } from "../parts/confirm.js";
import { headline } from "../parts/job-summary.js";
import { button } from "../queued/header.js";
import { isActive } from "../queued/status.js";

/** Evaluate `candidates` beside the base model, and export `checkpoint`. A reward model writes no replies to score. */
export function shippingButtons(page, job, checkpoint, candidates, act) {
  const evaluate = act(() => evaluateCheckpoints(page, job, candidates));
  return html`
    ${METHODS[job.method.type].head === "scalar" ? nothing : button("Evaluate", evaluate)}
    <a class="button" href="#/exports/new/${checkpoint.id}">Export</a>
  `;
}

/** `files` holds, by checkpoint, the listings that the user has opened. */
export function checkpointsCard(page, job, checkpoints, files, act) {
  const results = job.result_files.map(
    (id) =>
      html`<button class="quiet" @click=${act(() => download(pathOf(FILES, id, "content")))}>
        Results CSV
      </button>`,
  );
  const none = isActive(job)
    ? "None yet. The final model appears here, and any checkpoint on the way."
    : "None.";
  const space = html`<small
    >With its results and any state for resuming, the job takes ${format.bytes(job.bytes)}.</small
  >`;

  function row(checkpoint) {
    const { measure, validation } = headline(job, checkpoint.metrics);
    const score = validation == null ? "" : ` · validation ${measure} ${format.number(validation)}`;
    const save = act(() => downloadArchive(checkpoint.id));
    const toggle = async ({ target: details }) => {
      if (details.open) files[checkpoint.id] = await fetchFiles(checkpoint.id);
      else delete files[checkpoint.id];
    };
    return html`
      <article class="checkpoint">
        <h3>
          ${checkpoint.final ? "Final" : "Saved"} ${checkpoint.kind}
          ${checkpoint.best ? html`<b class="badge succeeded">Best</b>` : nothing}
          <span>Step ${format.whole(checkpoint.step_number)}${score}</span>
        </h3>
        <div class="actions">
          ${shippingButtons(page, job, checkpoint, [checkpoint], act)}
          ${button(`Download ${format.bytes(checkpoint.bytes)}`, save)}
        </div>
        <code class="copyable">${checkpoint.fine_tuned_model_checkpoint}</code>
        <details .open=${checkpoint.id in files} @toggle=${act(toggle)}>
          <summary>Files</summary>
          ${fileList(checkpoint.id, files[checkpoint.id] ?? [], act)}
          <button class="link" @click=${act(() => deleteCheckpoint(checkpoint))}>
            Delete this checkpoint
          </button>
        </details>
      </article>
    `;
  }
  return card(
    "Checkpoints",
    checkpoints.length
      ? [repeat(checkpoints, ({ id }) => id, row), space]
      : html`<p class="muted">${none}</p>`,
    results,
  );
}

async function deleteCheckpoint({ id, step_number, bytes, final, best }) {
  const title = `Delete the checkpoint of step ${format.whole(step_number)}?`;
  const role = final ? "It is the job's final model. " : best ? "It is the job's best. " : "";
  const text = `${role}Its ${format.bytes(bytes)} will be gone for good, and its ft: name will stop working.`;
  if (await confirmed({ title, text, verb: "Delete checkpoint" })) await remove(pathOf(CHECKPOINTS, id));
}
