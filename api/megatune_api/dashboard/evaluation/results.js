// The models of an evaluation side by side, and their replies row by row.

import * as format from "../format.js";
import { options } from "../forms/controls.js";
import { html, nothing } from "../html.js";
import { card } from "../parts/card.js";
import { colourStyle } from "../parts/colours.js";
import { callText, exchange, reply, turn } from "../parts/replies.js";
import { table } from "../parts/table.js";

const FILTER_TITLES = {
  differing: "Where the scores differ",
  worse: "Where a model is worse than A",
  all: "All rows",
};

export const evaluationName = ({ id }) => `Evaluation ${id.slice(-10)}`;

export const letterOf = (index) => String.fromCharCode(65 + index);

export const scoreText = (score) =>
  score === 0 || Math.abs(score) >= 0.01 ? score.toFixed(3) : format.number(score);

export const lettered = (name, index) =>
  html`<span class="lettered"
    ><b .style=${colourStyle(index)}>${letterOf(index)}</b><span>${name}</span></span
  >`;

export const isCompared = ({ results }) => results.length > 1 && results[0].score != null;

/** `rows` are from `readRows`, once they have come. */
export function resultsCard(evaluation, rows) {
  const results = evaluation.results.map((result, index) => ({ ...result, index }));
  const ends = results.flatMap((result) => [
    result.score_low ?? result.score,
    result.score_high ?? result.score,
  ]);
  const axis = [Math.min(0, ...ends), Math.max(1, ...ends)];
  const against = ({ index }) => {
    const { better, worse } = rows.against[index];
    return index ? `${format.whole(better)} better, ${format.whole(worse)} worse` : null;
  };
  const columns = {
    Model: ({ model, index }) => lettered(model, index),
    Score: ({ score }) => html`<b>${scoreText(score)}</b>`,
    "95% interval": (result) => interval(result, axis),
    Loss: ({ loss }) => format.number(loss),
    ...(rows && isCompared(evaluation) && { "Rows against A": against }),
  };
  return card(
    "Results",
    table(results, columns),
    html`<small>On ${format.counted(results[0].rows, "row")}</small>`,
  );
}

function interval({ score, score_low: low, score_high: high, index }, [start, end]) {
  if (low == null) return "–";
  const at = (value) => `${(100 * (value - start)) / (end - start)}%`;
  const style = `--low: ${at(low)}; --score: ${at(score)}; --high: ${at(high)}; ${colourStyle(index)}`;
  return html`${scoreText(low)} to ${scoreText(high)}
    <div class="interval" aria-hidden="true" .style=${style}></div>`;
}

/** `view` is `{ filter, count }`: which rows are shown, and how many of them. */
export function rowsCard(evaluation, { groups }, view, { onFilter, onMore }) {
  const { count, first } = groups[view.filter];
  const titles = Object.entries(FILTER_TITLES).map(([name, title]) => [
    name,
    `${title} (${format.whole(groups[name].count)})`,
  ]);
  const chooser = html`<select aria-label="Which rows" @change=${onFilter}>
    ${options(titles, view.filter)}
  </select>`;
  const more = html`<button class="more" @click=${onMore}>Show more rows</button>`;
  const rest = html`<small
    >These are the first ${format.whole(first.length)}. The download has every row.</small
  >`;
  const content = [
    count ? first.slice(0, view.count).map(rowOf) : html`<p class="muted">There is no such row.</p>`,
    view.count < first.length ? more : count > first.length ? rest : nothing,
  ];
  return card("Replies", content, isCompared(evaluation) ? chooser : nothing);
}

const messageText = ({ role, content, tool_calls: calls = [] }) =>
  `${role}: ${[content, ...calls.map(callText)].filter(Boolean).join("\n")}`;

function rowOf({ place, messages, text, reference, replies }) {
  const prompt =
    text ?? (messages.length === 1 ? messages[0].content : messages.map(messageText).join("\n\n"));
  const scores = replies.map(({ score }) => score);
  const replyOf = (one, index) => {
    const notes = [
      one.score == null ? `loss ${format.number(one.loss)}` : `scores ${format.number(one.score)}`,
      one.finish_reason === "length" && "cut off",
    ];
    const isAhead = one.score === Math.max(...scores) && one.score > Math.min(...scores);
    const said = turn({ content: one.text, reasoning_content: one.reasoning, tool_calls: one.tool_calls });
    const title = html`<span title=${one.model}>${lettered("", index)}</span>`;
    return reply({ title, note: notes.filter(Boolean).join(", "), kind: isAhead ? "ahead" : "" }, [
      one.text == null ? nothing : said,
      one.error ? html`<p class="mistake">${one.error}</p>` : nothing,
    ]);
  };
  const expected = reference ? reply({ title: "Expected", kind: "expected" }, turn(reference)) : nothing;
  return exchange(prompt, [expected, replies.map(replyOf)], html`<small>${format.sentence(place)}</small>`);
}
