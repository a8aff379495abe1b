"""From messages to tokens, through the model's own chat template."""

from megatune_engine.data.rendering.renderer import Renderer

__all__ = ["Renderer"]
