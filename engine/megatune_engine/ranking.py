"""Which of two validations is the better. The service ranks checkpoints by the same rule as the engine."""

from collections.abc import Mapping


def merit(metrics: Mapping[str, float | None]) -> float | None:
    """Higher is better: the validation reward where there is one, and otherwise the validation loss, negated."""
    if "valid_reward_mean" in metrics:
        return metrics["valid_reward_mean"]
    return None if (loss := metrics.get("valid_loss")) is None else -loss
