"""Everything but the weights that goes into a checkpoint's `model/` folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.spec import Method


@dataclass(frozen=True, kw_only=True)
class Export:
    files: ModelFiles
    skeleton: Skeleton
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Sequence[int]
    merge: bool = False  # a LoRA adapter into a whole model
    # For the model card.
    method: Method
    settings: Mapping[str, Any]  # those that are `None` are left out
    data_sha256: str
    step: int
    metrics: Mapping[str, float | None]

    @property
    def is_adapter(self) -> bool:
        return self.skeleton.lora is not None and not self.merge

    @property
    def base_name(self) -> str:
        """The model whose weights the job loaded, under any adapter."""
        return self.files.source.location if self.files.snapshot else self.files.name

    @property
    def earlier_adapter_name(self) -> str | None:
        """The adapter that the job went on from, if it did."""
        source = self.files.source
        if source.adapter is None:
            return None
        return source.adapter_name or source.adapter.name

    @property
    def grown_vocab_size(self) -> int | None:
        """What the base model must be resized to, where added tokens lie past its own rows."""
        if (stored := self.files.stored_vocab_size) is None:
            return None
        size = self.files.config.get_text_config().vocab_size
        return None if size == stored else size

    @property
    def needs_remote_code(self) -> bool:
        """Whether the model or its tokenizer was built from code of its own, which whoever loads it must trust."""
        auto_maps = getattr(self.files.config, "auto_map", None), self.tokenizer.init_kwargs.get("auto_map")
        return self.files.source.trust_remote_code and any(auto_maps)
