// An evaluation's result file has a line for each row, and may take gigabytes. It is read as it arrives, and not kept.

import { ApiError, FILES, getStream, pathOf } from "../api.js";

const MOST_KEPT = 500;

/** The rows that the user can ask to see. */
const FILTERS = {
  differing: (scores) => new Set(scores).size > 1,
  worse: ([first, ...others]) => others.some((score) => score < first),
  all: () => true,
};

/**
 * `against` has, for each model, the rows on which it scores `better` and `worse` than the first.
 * `groups` has, for each filter, the `count` of its rows and the `first` of them.
 */
export async function readRows(evaluation, isWanted) {
  const against = evaluation.models.map(() => ({ better: 0, worse: 0 }));
  const groups = Object.fromEntries(Object.keys(FILTERS).map((name) => [name, { count: 0, first: [] }]));
  for await (const line of linesOf(await getStream(pathOf(FILES, evaluation.result_file, "content")))) {
    if (!isWanted()) break;
    const row = JSON.parse(line);
    const scores = row.replies.map(({ score }) => score);
    scores.forEach((score, index) => {
      if (score > scores[0]) against[index].better += 1;
      if (score < scores[0]) against[index].worse += 1;
    });
    for (const [name, group] of Object.entries(groups)) {
      if (FILTERS[name](scores) && ++group.count <= MOST_KEPT) group.first.push(row);
    }
  }
  return { against, groups };
}

async function* linesOf(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => Promise.reject(new ApiError("The rows stopped coming.", 0)));
  let unfinished = "";
  try {
    for (let piece = await read(); !piece.done; piece = await read()) {
      const lines = (unfinished + piece.value).split("\n");
      unfinished = lines.pop();
      yield* lines;
    }
  } finally {
    reader.cancel().catch(console.warn);
  }
}
