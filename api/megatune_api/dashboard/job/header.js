import { JOBS, pathOf } from "../api.js";
import { nothing } from "../html.js";
import { editAgain } from "../new-job/request.js";
import { downloadArchive } from "../parts/checkpoint-files.js";
import { jobName, methodTitle } from "../parts/job-summary.js";
import { button, header, lifecycleButtons } from "../queued/header.js";
import { shippingButtons } from "./checkpoints.js";

export function jobHeader(page, job, checkpoints, act) {
  const final = checkpoints.find((checkpoint) => checkpoint.final);
  const finalAndBest = checkpoints.filter((checkpoint) => checkpoint.final || checkpoint.best);
  const lifecycle = lifecycleButtons(job, act, {
    path: pathOf(JOBS, job.id),
    noun: "job",
    holds: "Its curves, checkpoints and model",
    list: "#/",
    editAgain: () => editAgain(page, job),
    canPause: job.method[job.method.type].hyperparameters.resumable !== false,
  });
  const save = act(() => downloadArchive(final.id));
  const which = finalAndBest.length > 1 ? "final " : "";
  const buttons = [
    lifecycle,
    final
      ? [
          shippingButtons(page, job, final, finalAndBest, act),
          button(`Download ${which}${final.kind}`, save, true),
        ]
      : nothing,
  ];
  return header(job, { title: jobName(job), subtitle: `${methodTitle(job)} · ${job.model}`, buttons });
}
