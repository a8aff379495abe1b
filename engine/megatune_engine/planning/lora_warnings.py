"""What a LoRA job's settings leave out or lose, which its user may not expect."""

from megatune_engine.models.base_precision import quantized_to
from megatune_engine.models.experts import find_experts
from megatune_engine.models.skeleton import Skeleton


def lora_warnings(skeleton: Skeleton) -> list[str]:
    if not (lora := skeleton.lora):
        return []
    found = []
    experts = find_experts(skeleton.model.get_submodule(skeleton.layers_path)).values()
    if experts and not lora.experts:
        share = (
            sum(weight.numel() for module in experts for weight in module.parameters()) / skeleton.parameters
        )
        found.append(
            f"No adapter touches the routed experts, which are {share:.0%} of this model's parameters. Set "
            "lora.experts to adapt them too."
        )
    if quantized := quantized_to(skeleton):
        found.append(
            f"The frozen weights are quantized to {quantized} as they load (lora.base_precision), which loses "
            "some precision. The adapter is trained on those weights."
        )
    return found
