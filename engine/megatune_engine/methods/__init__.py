"""The training methods, each a small objective on the one streamed step."""

from megatune_engine import spec
from megatune_engine.methods.base import Method
from megatune_engine.methods.dpo import DirectPreference
from megatune_engine.methods.reinforcement import Reinforcement
from megatune_engine.methods.reward_model import RewardModelling
from megatune_engine.methods.supervised import Supervised

METHODS: dict[spec.Method, type[Method]] = {
    "supervised": Supervised,
    "dpo": DirectPreference,
    "reward_model": RewardModelling,
    "reinforcement": Reinforcement,
}
