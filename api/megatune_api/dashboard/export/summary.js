// How an export is named and listed.

import * as format from "../format.js";
import { html, nothing } from "../html.js";
import { downloadArchive } from "../parts/checkpoint-files.js";
import { table } from "../parts/table.js";
import { button } from "../queued/header.js";
import { addressOf, created, standing, statusBadge } from "../queued/status.js";

export const FORMATS = {
  gguf: { title: "GGUF", purpose: "One file, for llama.cpp and Ollama. An adapter is merged first." },
  merged: { title: "Merged model", purpose: "A whole model, for vLLM, SGLang and transformers." },
  as_is: { title: "As it is", purpose: "The checkpoint unchanged, to push to Hugging Face." },
};

export const exportName = ({ format, quantization }) =>
  [FORMATS[format].title, quantization].filter(Boolean).join(" ");

export function exportsTable(exports, act, { withModel }) {
  const name = (one) => html`
    <a class="name" href=${addressOf(one.id)}>${exportName(one)}</a>
    ${one.push_to_hub ? html`<small>To ${one.push_to_hub.repo}</small>` : nothing}
    ${withModel ? html`<small>${one.model}</small>` : nothing}
  `;
  const download = ({ checkpoint_id: id }) => {
    const save = act(() => downloadArchive(id));
    return id && button("Download", save);
  };
  return table(exports, {
    Export: name,
    Status: (one) => [statusBadge(one), standing(one)],
    Size: ({ bytes }) => (bytes ? format.bytes(bytes) : null),
    Created: created,
    "": download,
  });
}
