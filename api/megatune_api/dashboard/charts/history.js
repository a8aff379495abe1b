import { get, JOBS, pathOf } from "../api.js";

// The service thins a longer curve to this many points and keeps its spikes, so drawing costs the same at any length.
const MAX_POINTS = 1500;

/** One job's metrics: the whole curve in outline, and the zoomed range in detail. */
export class History {
  whole = [];
  visible = [];
  /**
   * Where `visible` is thinned it holds the extremes, whose average is not the curve's. These rows then have each
   * metric's mean over a group of steps, placed at the group's middle. Otherwise this is null.
   */
  means = null;
  range = null; // the zoom that `visible` was fetched for
  #seen;
  #groups = { size: 0, rows: [] };

  async update(job, range) {
    const state = [job.status, job.step, job.progress?.phase].join();
    const moved = state !== this.#seen;
    const zoomed = range !== this.range;
    if (!moved && !zoomed) return;

    const fetchRows = async (params) => (await get(pathOf(JOBS, job.id, "metrics"), params)).data;
    const bounds = {
      after_step: range?.first ? range.first - 1 : null,
      before_step: range?.last ? range.last + 1 : null,
    };
    const whole = moved ? await fetchRows({ max_points: MAX_POINTS }) : this.whole;
    const visible = range ? await fetchRows({ ...bounds, max_points: MAX_POINTS }) : whole;
    const known = zoomed ? { size: 0, rows: [] } : this.#groups;
    const groups = await groupsOver(visible, known, (params) => fetchRows({ ...bounds, ...params }));
    Object.assign(this, {
      whole,
      visible,
      range,
      means: groups.size ? centred(groups, visible[0].step) : null,
    });
    this.#seen = state;
    this.#groups = groups;
  }
}

/**
 * The means of groups of steps over `visible`, as `{ size, rows }`. A size of 0 says that nothing was thinned.
 * The size is a power of two, so it seldom changes as a job goes on, and the `known` groups need not be fetched again.
 */
async function groupsOver(visible, known, fetchRows) {
  const last = visible.at(-1)?.step;
  const span = visible.length && last - visible[0].step;
  if (span < MAX_POINTS) return { size: 0, rows: [] };

  const size = 2 ** Math.ceil(Math.log2(span / MAX_POINTS + 1));
  const isFinal = ({ step }) => step % size === 0 && step < last; // a restarted job takes back its later steps
  const kept = size === known.size ? known.rows.slice(0, known.rows.findLastIndex(isFinal) + 1) : [];
  const from = kept.length ? { after_step: kept.at(-1).step } : {};
  return { size, rows: [...kept, ...(await fetchRows({ mean_of: size, ...from }))] };
}

const centred = ({ rows }, firstStep) =>
  rows.map((row, index) => ({
    ...row,
    step: ((index ? rows[index - 1].step + 1 : firstStep) + row.step) / 2,
  }));
