// Which metrics share a chart. One that this file has never heard of still gets a chart of its own.

import * as format from "../format.js";

const TITLES = {
  reward_mean: "Reward",
  loss: "Loss",
  accuracy: "Accuracy",
  mean_token_accuracy: "Token accuracy",
  margin: "Margin",
  reward_chosen: "Reward of chosen replies",
  reward_rejected: "Reward of rejected replies",
  reward_desirable: "Reward of desirable replies",
  reward_undesirable: "Reward of undesirable replies",
  reward_std: "Reward spread",
  kl: "KL to the starting model",
  teacher_kl: "KL from the teacher",
  sft_loss: "Supervised loss",
  tool_error_share: "Share of tool calls that failed",
  reply_tokens: "Reply length",
  cut_off_share: "Share of replies cut off",
  no_spread_share: "Share of groups with no spread",
  clipped_share: "Share of tokens clipped",
  grader_error_share: "Share of grader errors",
  logprob_gap: "Sampler–trainer gap",
  learning_rate: "Learning rate",
  grad_norm: "Gradient norm",
  tokens_per_second: "Tokens a second",
  memory: "Memory",
};
// These axes start at zero, so that small changes in a steady figure do not look like large ones.
const FROM_ZERO = ["learning_rate", "grad_norm", "tokens_per_second", "memory"];
const FORMATS = { memory: format.bytes, learning_rate: format.scientific };
const SPLITS = { train: "Training", valid: "Validation" };
const MEMORY = { gpu: "GPU", host: "Host" };

/**
 * The charts that `rows` can fill, the most telling first: `{ title, format, fromZero, series }`.
 * A series is `{ key, name, colour }`. A `noisy` one is smoothed, and a `sparse` one has a dot at each measurement.
 */
export function chartsFor(rows) {
  const keys = new Set();
  for (const row of rows) for (const key in row) if (row[key] != null) keys.add(key);

  const charts = new Map(Object.keys(TITLES).map((id) => [id, []]));
  for (const key of [...keys].filter((key) => key !== "step").sort()) {
    const { chart, ...series } = describe(key);
    charts.set(chart, [...(charts.get(chart) ?? []), { key, ...series }]);
  }
  return [...charts]
    .filter(([, series]) => series.length)
    .map(([id, series]) => ({
      title: TITLES[id] ?? format.sentence(id),
      format: FORMATS[id] ?? format.number,
      fromZero: FROM_ZERO.includes(id),
      series,
    }));
}

function describe(key) {
  const [first, ...rest] = key.split("_");
  if (first in MEMORY && key.endsWith("_bytes"))
    return { chart: "memory", name: MEMORY[first], colour: first === "gpu" ? 2 : 3 };
  if (first in SPLITS) {
    return {
      chart: rest.join("_"),
      name: SPLITS[first],
      colour: first === "train" ? 0 : 1,
      noisy: first === "train",
      sparse: first === "valid",
    };
  }
  return { chart: key, name: "", colour: 0, noisy: key !== "learning_rate" };
}
