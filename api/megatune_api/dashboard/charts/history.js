import { get, jobPath } from "../api.js";

// The service thins a longer curve to this many points and keeps its spikes, so drawing costs the same at any length.
const MAX_POINTS = 1500;

/** One job's metrics: the whole curve in outline, and the zoomed range in detail. */
export class History {
  whole = [];
  visible = [];
  #seen;
  #range = null;

  async update(job, range) {
    const state = [job.status, job.step, job.progress?.phase].join();
    const moved = state !== this.#seen;
    if (moved) this.whole = await fetchRows(job);
    if (!range) this.visible = this.whole;
    else if (moved || range !== this.#range) this.visible = await fetchRows(job, range);
    [this.#seen, this.#range] = [state, range];
  }
}

async function fetchRows(job, range) {
  const bounds = range && { after_step: range[0] > 0 ? range[0] - 1 : null, before_step: range[1] + 1 };
  return (await get(jobPath(job.id, "metrics"), { ...bounds, max_points: MAX_POINTS })).data;
}
