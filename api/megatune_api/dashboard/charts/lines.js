// From a job's history to the points of one line. Points are `{ steps, values }`, and a null value leaves a gap.

import { smoothed } from "./smoothing.js";

/** A series with its `measured` points, which the legend reads out, and the `trend` that is drawn in bold. */
export function lineOf(series, history, smoothing) {
  const measured = pointsOf(history.visible, series.key);
  if (!series.noisy) return { ...series, measured, ...drawnToTheEdges(measured, history, series.key) };
  const { steps, values } = history.means ? pointsOf(history.means, series.key) : measured;
  return { ...series, measured, trend: { steps, values: smoothed(values, smoothing) } };
}

/** The last measurement at or before `step`, as `[step, value]`, if there is one. */
export function readingAt({ measured, before }, step) {
  const index = measured.steps.findLastIndex((other) => other <= step);
  return index < 0 ? before : [measured.steps[index], measured.values[index]];
}

function pointsOf(rows, key) {
  const held = rows.filter((row) => key in row);
  return { steps: held.map((row) => row.step), values: held.map((row) => row[key]) };
}

/**
 * Validations are far apart, and a zoomed range may hold none, so the line is extended toward the nearest point on
 * each side. `before` is the one on the left, for the legend to read out.
 */
function drawnToTheEdges(measured, { whole, range }, key) {
  if (!range) return { trend: measured };
  const { first, last = Infinity } = range;
  const outline = pairsOf(pointsOf(whole, key));
  const before = outline.findLast(([step]) => step < first);
  const after = outline.find(([step]) => step > last);
  const inside = pairsOf(measured);
  const pairs = [
    ...crossing(first, before, inside[0] ?? after),
    ...inside,
    ...crossing(last, inside.at(-1) ?? before, after),
  ];
  return { before, trend: { steps: pairs.map(([step]) => step), values: pairs.map(([, value]) => value) } };
}

const pairsOf = ({ steps, values }) => steps.map((step, index) => [step, values[index]]);

/** Where the straight line between two points crosses `edge`: one point, or none. */
function crossing(edge, [leftStep, left] = [], [rightStep, right] = []) {
  if (left == null || right == null || edge === leftStep || edge === rightStep) return [];
  return [[edge, left + ((right - left) * (edge - leftStep)) / (rightStep - leftStep)]];
}
