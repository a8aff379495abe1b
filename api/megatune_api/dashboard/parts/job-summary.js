// How a job is named and summed up, wherever it appears.

import * as format from "../format.js";
import { METHODS } from "../methods.js"; // the service generates this module

export const methodTitle = (job) => METHODS[job.method.type].title;
export const modelName = (job) => job.model.split("/").at(-1);
// An unnamed job goes by the end of its id, as its ft: name does. Many jobs share a base model, so that would not do.
export const jobName = (job) => job.suffix || `Job ${job.id.slice(-10)}`;

/** By the speed so far or, until that is known, by the plan's. */
export function timeLeft(job) {
  if (job.status !== "running") return null;
  if (job.estimated_finish) return format.duration(job.estimated_finish - format.now());
  const planned = job.memory?.step_seconds * (job.total_steps - job.step);
  return planned > 0 ? `about ${format.duration(planned)}` : null;
}

/** The figure to watch. With a grader it is the reward, as the loss then stays near zero and says little. */
export function headline(job, metrics = job.latest_metrics) {
  const [measure, key] = METHODS[job.method.type].takes_grader ? ["reward", "reward_mean"] : ["loss", "loss"];
  return { measure, training: metrics[`train_${key}`], validation: metrics[`valid_${key}`] };
}
