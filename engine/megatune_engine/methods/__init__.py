"""The training methods, each a small objective on the one streamed step."""

from megatune_engine import spec
from megatune_engine.methods.base import Method
from megatune_engine.methods.supervised import Supervised

METHODS: dict[spec.Method, type[Method]] = {"supervised": Supervised}
