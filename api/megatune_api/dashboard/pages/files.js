// The project's uploads, and what else takes its space.

import { download, EVALUATIONS, EXPORTS, FILES, JOBS, newest, pathOf, post, remove } from "../api.js";
import { evaluationName } from "../evaluation/results.js";
import { exportName } from "../export/summary.js";
import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { breakdown } from "../parts/breakdown.js";
import { card } from "../parts/card.js";
import { confirmed } from "../parts/confirm.js";
import { jobName } from "../parts/job-summary.js";
import { table } from "../parts/table.js";
import { addressOf, created } from "../queued/status.js";

const FILES_AT_A_TIME = 50;
const LARGEST_SHOWN = 10;
// The bytes of each of these include its results, so only uploads are counted as files.
const KINDS = {
  jobs: { path: JOBS, nameOf: jobName },
  exports: { path: EXPORTS, nameOf: (one) => `${exportName(one)} of ${one.model}` },
  evaluations: { path: EVALUATIONS, nameOf: evaluationName },
};

const totalBytes = (items) => items.reduce((total, item) => total + item.bytes, 0);

export function filesPage(page) {
  const act = page.actor(draw);
  let count = FILES_AT_A_TIME;
  let uploads, others, isStale;

  const change = (work) => act(() => work().finally(() => (isStale = true)));

  function actions(file) {
    const path = pathOf(FILES, file.id);
    const text = `That frees ${format.bytes(file.bytes)}. Jobs that used it keep their models.`;
    const erase = async () =>
      (await confirmed({ title: `Delete ${file.filename}?`, text, verb: "Delete file" })) && remove(path);
    return html`
      <div class="actions">
        ${file.expires_at ? html`<button class="quiet" @click=${change(() => post(`${path}/keep`))}>Keep</button>` : nothing}
        <button class="quiet" @click=${act(() => download(`${path}/content`))}>Download</button>
        <button class="quiet" @click=${change(erase)}>Delete</button>
      </div>
    `;
  }

  function uploadsCard() {
    if (!uploads.length)
      return card("Uploads", html`<p class="muted">None yet. A new job or evaluation uploads its files.</p>`);
    const more = html`<button class="more" @click=${act(() => (count += FILES_AT_A_TIME))}>
      Show older files
    </button>`;
    const columns = {
      File: nameOf,
      Size: ({ bytes }) => format.bytes(bytes),
      Uploaded: created,
      "": actions,
    };
    return card("Uploads", [
      table(uploads.slice(0, count), columns),
      count < uploads.length ? more : nothing,
    ]);
  }

  function draw() {
    page.show(
      "Files",
      html`
        <header class="page-header"><h1>Files</h1></header>
        <div class="columns">${uploadsCard()} ${spaceCard(uploads, others)}</div>
      `,
    );
  }

  // These lists can be long, so they are not fetched again every second.
  page.poll(async () => {
    if (uploads && !isStale) return;
    others ??= await fetchOthers();
    ({ items: uploads } = await newest(FILES, Infinity, { purpose: "fine-tune" }));
    isStale = false;
    draw();
  });
}

async function fetchOthers() {
  const others = [];
  for (const [kind, { path, nameOf }] of Object.entries(KINDS)) {
    const { items } = await newest(path, Infinity);
    others.push(items.map((item) => ({ kind, id: item.id, name: nameOf(item), bytes: item.bytes })));
  }
  return others.flat();
}

const nameOf = ({ id, filename, status, status_details, expires_at }) => html`
  <span class="name" title=${id}>${filename}</span>
  ${status === "error" ? html`<small class="mistake">${status_details}</small>` : nothing}
  ${expires_at ? html`<small>Expires ${format.moment(expires_at)}</small>` : nothing}
`;

function spaceCard(uploads, others) {
  const byKind = Object.keys(KINDS).map((kind) => [
    kind,
    totalBytes(others.filter((item) => item.kind === kind)),
  ]);
  const sizes = { uploads: totalBytes(uploads), ...Object.fromEntries(byKind) };
  const largest = others
    .filter(({ bytes }) => bytes)
    .sort((one, other) => other.bytes - one.bytes)
    .slice(0, LARGEST_SHOWN);
  const row = ({ id, name, bytes }) =>
    html`<li><a href=${addressOf(id)}>${name}</a> <span class="muted">${format.bytes(bytes)}</span></li>`;
  return card("Space", [
    breakdown("This project", totalBytes([...uploads, ...others]), sizes),
    largest.length
      ? html`<h3>Largest results</h3>
          <ul class="file-list">
            ${largest.map(row)}
          </ul>`
      : nothing,
  ]);
}
