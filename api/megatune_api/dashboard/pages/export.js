import { CHECKPOINTS, EXPORTS, get, getIfPresent, pathOf } from "../api.js";
import { exportAgain, LABELS } from "../export/request.js";
import { exportName } from "../export/summary.js";
import * as format from "../format.js";
import { reworded } from "../forms/wording.js";
import { html, nothing } from "../html.js";
import { card, facts } from "../parts/card.js";
import { downloadArchive, fetchFiles, fileList } from "../parts/checkpoint-files.js";
import { notice } from "../parts/messages.js";
import { Activity } from "../queued/activity.js";
import { button, header, lifecycleButtons } from "../queued/header.js";
import { addressOf, progress, took } from "../queued/status.js";

export function exportPage(page, id) {
  const path = pathOf(EXPORTS, id);
  const act = page.actor(draw);
  const activity = new Activity(path, act);
  let shown, result, files; // `result` is the checkpoint that it made, and null if that has been deleted

  const save = act(() => downloadArchive(result.id));
  const buttons = () => [
    lifecycleButtons(shown, act, {
      path,
      noun: "export",
      holds: "The files that it made here",
      list: "#/exports",
      editAgain: () => exportAgain(page, shown),
    }),
    result ? button(`Download ${format.bytes(result.bytes)}`, save, true) : nothing,
  ];

  function outcome() {
    const hub = shown.push_to_hub;
    const details = facts({
      From: html`<a href=${addressOf(shown.fine_tuning_job_id)}>${shown.model}</a>`,
      Name:
        result?.kind === "model"
          ? html`<code class="copyable">${result.fine_tuned_model_checkpoint}</code>`
          : null,
      "Hugging Face":
        hub &&
        (shown.hub_url ? html`<a href=${shown.hub_url}>${hub.repo}</a>` : `${hub.repo}, not pushed yet`),
      Took: took(shown),
    });
    const gone = result === null ? html`<p class="muted">Its files have been deleted.</p>` : nothing;
    return card("Result", [progress(shown), details, result ? fileList(result.id, files, act) : gone]);
  }

  function draw() {
    const title = exportName(shown);
    page.show(
      title,
      html`
        ${header(shown, { title, subtitle: "Export", buttons: buttons() })}
        ${notice("error", shown.error && reworded(shown.error, LABELS))}
        <div class="columns">${outcome()} ${activity.card()}</div>
      `,
    );
  }

  page.poll(async () => {
    const current = await get(path);
    await activity.update(current);
    if (current.checkpoint_id && result === undefined) {
      const checkpoint = await getIfPresent(pathOf(CHECKPOINTS, current.checkpoint_id));
      files = checkpoint && (await fetchFiles(checkpoint.id));
      result = checkpoint;
    }
    shown = current;
    draw();
  });
}
