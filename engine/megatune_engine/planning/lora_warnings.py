"""What a LoRA job's settings leave out or lose, which its user may not expect."""

from megatune_engine.models.experts import find_experts, find_stacks
from megatune_engine.models.skeleton import Skeleton


def lora_warnings(skeleton: Skeleton) -> list[str]:
    if not (lora := skeleton.lora):
        return []
    found, layers = [], skeleton.model.get_submodule(skeleton.layers_path)
    if not lora.experts and (experts := set(find_stacks(layers).values())):
        untouched = sum(weight.numel() for module in experts for weight in module.parameters())
        advice = (
            "Set lora.experts to adapt them too"
            if find_experts(layers)
            else "LoRA cannot adapt this family's"
        )
        found.append(
            f"No adapter touches the routed experts, which are {untouched / skeleton.parameters:.0%} of this "
            f"model's parameters. {advice}."
        )
    if skeleton.quantized_to:
        found.append(
            f"The frozen weights are quantized to {skeleton.quantized_to} as they load (lora.base_precision), which "
            "loses some precision. The adapter is trained on those weights."
        )
    return found
