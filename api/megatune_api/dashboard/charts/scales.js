// The vertical axis. Each scale has a `name` that changes whenever the plot must be built again.

/** `{ name, options, splits }`: uPlot's options for the scale, and for a logarithmic one the places of its ticks. */
export function scaleFor(lines, { log, fromZero }) {
  if (!log) return { name: "linear", options: { range: (_, low, high) => padded(fromZero ? 0 : low, high) } };
  const values = lines
    .flatMap((line) => [...line.measured.values, ...line.trend.values])
    .filter((value) => value != null);
  return values.every((value) => value > 0) ? logarithmic() : symmetricLog(values);
}

function padded(low, high) {
  if (high == null) return [0, 1];
  // A nearly flat curve gets enough room that its ticks differ in the digits that are shown.
  const margin = Math.max((high - low) * 0.06, Math.abs(high) * 0.005) || 0.06;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

const logarithmic = () => ({
  name: "log",
  options: { distr: 3, range: (_, low, high) => (low == null ? [1, 10] : [low / 1.05, high * 1.05]) },
  splits: evenSplits(Math.log, Math.exp),
});

/** A logarithm has no place for zero or less. This is logarithmic on both sides of zero, and linear close to it. */
function symmetricLog(values) {
  const sizes = values
    .map(Math.abs)
    .filter(Boolean)
    .sort((one, other) => one - other);
  const linearWithin = 10 ** Math.floor(Math.log10(sizes[Math.floor(sizes.length / 4)] ?? 1));
  const squeeze = (value) => Math.asinh(value / linearWithin);
  const stretch = (place) => Math.sinh(place) * linearWithin;
  const range = (_, low, high) => padded(squeeze(low), squeeze(high)).map(stretch);
  return {
    name: `symmetric log beyond ${linearWithin}`,
    options: { distr: 4, asinh: linearWithin, range },
    splits: evenSplits(squeeze, (place) => (Math.abs(place) < 0.2 ? 0 : stretch(place))),
  };
}

// uPlot's own ticks fall on single digits, and a loss that moves from 1.4 to 1.1 would get none.
const evenSplits = (squeeze, stretch) => (_plot, _axis, low, high) => {
  const [start, length] = [squeeze(low), squeeze(high) - squeeze(low)];
  const digits = length > 1 ? 2 : 3;
  return [0.1, 0.3, 0.5, 0.7, 0.9].map((share) =>
    Number(stretch(start + share * length).toPrecision(digits)),
  );
};
