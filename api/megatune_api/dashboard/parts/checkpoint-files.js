// Downloading a checkpoint, whole or file by file.

import { CHECKPOINTS, download, get, pathOf } from "../api.js";
import * as format from "../format.js";
import { html } from "../html.js";

export const downloadArchive = (id) => download(pathOf(CHECKPOINTS, id, "archive"));

export const fetchFiles = async (id) => (await get(pathOf(CHECKPOINTS, id, "files"))).data;

export function fileList(id, files, act) {
  const row = ({ name, bytes, sha256 }) => html`
    <li title="SHA-256 ${sha256}">
      <button
        class="link"
        @click=${act(() => download(pathOf(CHECKPOINTS, id, "files", ...name.split("/"))))}
      >
        ${name}
      </button>
      <span class="muted">${format.bytes(bytes)}</span>
    </li>
  `;
  return html`
    <ul class="file-list">
      ${files.map(row)}
    </ul>
    <small>To resume a broken download and check its sums:</small>
    <pre class="copyable">megatune download ${id}</pre>
  `;
}
