"""Whether desirable and undesirable rows weigh about the same, as the KTO paper advises (its equation 8)."""

from collections.abc import Mapping

from megatune_engine.data.dataset import DatasetSummary

_LOWEST, _HIGHEST = 1, 4 / 3  # the desirable rows' total weight over the undesirable rows'
_SLACK = 1.1  # holding rows out of an even file leaves it a little uneven


def balance_warnings(summary: DatasetSummary, weights: Mapping[str, float]) -> list[str]:
    """`weights` are the method's own hyperparameters. Data with no labels has no warning."""
    good, bad = summary.desirable, summary.undesirable
    if not (good or bad):
        return []
    if not bad:
        return ["Every training row is desirable, so the model sees nothing to avoid. Check the labels."]
    if not good:
        return ["Every training row is undesirable, so the model sees nothing to imitate. Check the labels."]
    ratio = good * weights["desirable_weight"] / (bad * weights["undesirable_weight"])
    if _LOWEST / _SLACK <= ratio <= _HIGHEST * _SLACK:
        return []
    if ratio < _LOWEST:
        name, factors = "desirable_weight", (_LOWEST / ratio, _HIGHEST / ratio)
    else:
        name, factors = "undesirable_weight", (ratio / _HIGHEST, ratio / _LOWEST)
    low, high = (round(weights[name] * factor, 2) for factor in factors)
    return [
        f"The training rows are {good:,} desirable and {bad:,} undesirable, and with their weights the first "
        f"count {ratio:.3g} times as much as the second. The KTO paper advises 1 to 1.33 times: set {name} "
        f"between {low:g} and {high:g}."
    ]
