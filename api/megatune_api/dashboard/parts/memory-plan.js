import * as format from "../format.js";
import { html } from "../html.js";
import { breakdown } from "./breakdown.js";
import { facts } from "./card.js";

const TIERS = { gpu: "GPU", host: "Host memory", disk: "Disk" };
const ACTIVATIONS = { gpu: "On the GPU", host: "In host memory", both: "On the GPU and in host memory" };

export function memoryPlan(plan) {
  const trained =
    plan.trainable_parameters === plan.parameters ? "all" : format.compact(plan.trainable_parameters);
  const tiers = Object.keys(TIERS).filter((tier) => plan[`${tier}_bytes`]);
  return html`
    ${facts({
      Parameters: `${format.compact(plan.parameters)}, ${trained} trained`,
      Device: plan.device,
      "Optimizer state": plan.optimizer_state + (plan.state_on_disk ? ", on disk" : ""),
      "Frozen weights": plan.packed_as ? `Packed as ${plan.packed_as}` : null,
      "A step": plan.step_seconds ? `About ${format.number(plan.step_seconds)} s` : null,
      Experts: plan.expert_group ? `In groups of ${plan.expert_group}` : null,
      "Micro-batch": format.counted(plan.micro_batch_tokens, "token"),
      Activations: ACTIVATIONS[plan.activations],
      "Cached on the GPU": plan.cached_units ? format.counted(plan.cached_units, "unit") : null,
    })}
    ${tiers.map((tier) => breakdown(TIERS[tier], plan[`${tier}_bytes`], plan[tier]))}
  `;
}
