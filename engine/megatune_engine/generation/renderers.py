"""The renderer of a model, which also knows the model's stop tokens and the size of its embedding."""

from datetime import datetime

from megatune_engine.data.rendering import Renderer
from megatune_engine.models.generation_settings import stated_stop_ids
from megatune_engine.models.hub import ModelFiles


def renderer_for(files: ModelFiles, now: datetime | None = None) -> Renderer:
    """A chat template that prints the date is given `now`, or else the time at which it runs."""
    return Renderer(
        files.load_tokenizer(),
        now=now,
        more_stop_ids=stated_stop_ids(files),
        vocab_size=getattr(files.config.get_text_config(), "vocab_size", None),
        own_template=files.chat_template is not None,
    )
