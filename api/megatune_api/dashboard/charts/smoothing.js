/**
 * An exponential moving average that keeps `weight` of the past at each point. Dividing by the weights
 * gathered so far stops the first value from dragging the start of the curve.
 */
export function smoothed(values, weight) {
  let sum = 0;
  let gathered = 0;
  return values.map((value) => {
    if (value == null) return value;
    sum = sum * weight + value;
    gathered = gathered * weight + 1;
    return sum / gathered;
  });
}
