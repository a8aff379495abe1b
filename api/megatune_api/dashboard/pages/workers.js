import { get } from "../api.js";
import * as format from "../format.js";
import { html } from "../html.js";
import { card, facts } from "../parts/card.js";
import { emptyState } from "../parts/messages.js";
import { addressOf } from "../queued/status.js";

export function workersPage(page) {
  page.poll(async () => {
    const { data: workers } = await get("workers");
    page.show(
      "Workers",
      html`
        <header class="page-header"><h1>Workers</h1></header>
        ${
          workers.length
            ? html`<div class="tiles">${workers.map(workerCard)}</div>`
            : emptyState(
                "No worker is running",
                "Jobs wait in the queue until one starts. Run one for each GPU:",
                html`<pre>megatune worker --device cuda:0</pre>`,
              )
        }
      `,
    );
  });
}

function workerCard(worker) {
  return card(
    worker.hostname,
    facts({
      GPU: worker.gpu_name ?? worker.gpu_problem ?? "None: trains on the CPU",
      Device: worker.device.includes(":") ? worker.device : null,
      "GPU memory": worker.gpu_name && format.bytes(worker.gpu_bytes),
      "Host memory": format.bytes(worker.host_bytes),
      Disk: format.bytes(worker.disk_bytes),
      Cores: worker.cores,
      Job: worker.job_id && html`<a href=${addressOf(worker.job_id)}>${worker.job_id}</a>`,
      "Loaded for chat": worker.warm_model,
      "Last seen": format.ago(worker.last_seen_at),
    }),
    html`<span class="badge ${worker.status}">${format.sentence(worker.status)}</span>`,
  );
}
