import { download, get } from "../api.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";
import { isActive } from "../parts/job-summary.js";

const pathOf = (checkpoint, ...rest) => ["fine_tuning/checkpoints", checkpoint.id, ...rest].join("/");

export const downloadArchive = (checkpoint) => download(pathOf(checkpoint, "archive"));

/** `files` holds, by checkpoint, the listings that the user has opened. */
export function checkpointsCard(job, checkpoints, files, act) {
  const results = job.result_files.map(
    (id) =>
      html`<button class="quiet" @click=${act(() => download(`files/${id}/content`))}>Results CSV</button>`,
  );
  const none = isActive(job)
    ? "None yet. The final model appears here, and any checkpoint on the way."
    : "None.";
  const rows = checkpoints.map((checkpoint) => row(checkpoint, files, act));
  return card("Checkpoints", rows.length ? rows : html`<p class="muted">${none}</p>`, results);
}

function row(checkpoint, files, act) {
  const toggle = async ({ target: details }) => {
    if (details.open) files[checkpoint.id] = (await get(pathOf(checkpoint, "files"))).data;
    else delete files[checkpoint.id];
  };
  const fileRow = ({ name, bytes, sha256 }) => html`
    <li title="SHA-256 ${sha256}">
      <button class="link" @click=${act(() => download(pathOf(checkpoint, "files", name)))}>${name}</button>
      <span class="muted">${format.bytes(bytes)}</span>
    </li>
  `;
  return html`
    <article class="checkpoint">
      <div>
        <h3>
          ${checkpoint.final ? "Final" : "Saved"} ${checkpoint.kind}<span
            >step ${format.whole(checkpoint.step_number)}</span
          >
        </h3>
        <code class="copyable">${checkpoint.fine_tuned_model_checkpoint}</code>
      </div>
      <button @click=${act(() => downloadArchive(checkpoint))}>
        Download ${format.bytes(checkpoint.bytes)}
      </button>
      <details .open=${checkpoint.id in files} @toggle=${act(toggle)}>
        <summary>Files</summary>
        <ul>
          ${files[checkpoint.id]?.map(fileRow) ?? nothing}
        </ul>
        <p class="muted">To resume a broken download and check its sums:</p>
        <pre class="copyable">megatune download ${checkpoint.id}</pre>
      </details>
    </article>
  `;
}
