"""A sequence classifier in host memory, which borrows the GPU while it scores."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from megatune_engine.data.rendering import Renderer
from megatune_engine.errors import ConfigError, DataError, ModelError
from megatune_engine.generation.inference_memory import InferenceMemory, context_length
from megatune_engine.generation.loan import choose_terms, device_and_dtype, forward_only, lend
from megatune_engine.graders.base import GradingError
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import is_reward_model
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import ModelSource


class Classifier:
    def __init__(self, source: ModelSource, device: str, report: Reporter) -> None:
        files = _locate_classifier(source)
        self._source = source
        self._report = report
        self._device, dtype = device_and_dtype(device)
        self._tokenizer = files.load_tokenizer()
        self._renderer = Renderer(self._tokenizer) if self._tokenizer.chat_template else None
        self._model = _load(files, dtype, report)
        if source.adapter:  # the base model's own padding may be the token that ends a turn
            self._model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._longest = min(context_length(self._model.config), self._tokenizer.model_max_length)
        self._footprint = InferenceMemory.of(self._model.config, self._model.dtype.itemsize)

    def encode_text(self, text: str) -> list[int]:
        if tokens := self._tokenizer(text, truncation=True, max_length=self._longest)["input_ids"]:
            return tokens
        raise GradingError("The reward model's input is empty.", "sample_parse")

    def encode_reply(self, messages: list[dict[str, Any]], tools: Any, reply: str) -> list[int]:
        """As a reward model is trained: the whole conversation through its own template. Too long a one loses
        its start. A model with no template reads the reply alone.
        """
        if self._renderer is None:
            return self.encode_text(reply)
        try:
            tokens = self._renderer.conversation([*messages, {"role": "assistant", "content": reply}], tools)
        except DataError as error:
            raise GradingError(str(error), "other") from None
        return tokens[-self._longest :]

    def score(self, rows: list[list[int]], label: str | None) -> list[float]:
        """A single output as it is, or the probability of `label` among several."""
        column = self.column_of(label)
        longest = max(map(len, rows))
        least, wanted = self._footprint.reading(1, longest), self._footprint.reading(len(rows), longest)
        terms = choose_terms(self._model, self._device, least=least, wanted=wanted, budget=None)
        padding = self._model.config.get_text_config().pad_token_id
        size = 1 if padding is None else terms.working_bytes // least
        outputs = []
        with lend(self._model, self._device, terms.streamed_layers), forward_only():
            for start in range(0, len(rows), size):
                outputs.append(self._logits(rows[start : start + size], padding))
                self._report(Progress("generating", start + len(outputs[-1]), len(rows), "rewards"))
        logits = torch.cat(outputs)
        return (logits[:, 0] if column is None else logits.softmax(-1)[:, column]).tolist()

    def column_of(self, label: str | None) -> int | None:
        columns = {name: column for column, name in self._model.config.id2label.items()}
        if len(columns) == 1:
            return None
        if label not in columns:
            raise ConfigError(
                f"{self._source} has several labels. Set the grader's label to one of {', '.join(columns)}.",
                param="grader.label",
            )
        return columns[label]

    def _logits(self, rows: list[list[int]], padding: int | None) -> torch.Tensor:
        width = max(map(len, rows))
        tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=self._device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=self._device)
        return self._model(input_ids=tokens, attention_mask=mask, use_cache=False).logits.float().cpu()


def classifier_bytes(source: ModelSource, dtype: torch.dtype) -> int:
    """From its configuration alone."""
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(
            _locate_classifier(source).config, trust_remote_code=source.trust_remote_code
        )
    return model.num_parameters() * dtype.itemsize


def _locate_classifier(source: ModelSource) -> ModelFiles:
    """Given any other model, transformers would make up a head at random."""
    files = locate(source)
    if not (
        Adapter.open(source.adapter).has_scalar_head if source.adapter else is_reward_model(files.config)
    ):
        raise ModelError(
            f"{files.name} is neither a reward model nor a sequence classifier.", param="grader.model"
        )
    return files


def _load(files: ModelFiles, dtype: torch.dtype, report: Reporter) -> PreTrainedModel:
    """Through transformers, and not into a host store, since a classifier is often an encoder."""
    adapter = files.source.adapter
    try:
        model = AutoModelForSequenceClassification.from_pretrained(
            files.fetch_weights(report),
            dtype=dtype,
            trust_remote_code=files.source.trust_remote_code,
            use_safetensors=True,
            **({"num_labels": 1} if adapter else {}),
        )
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = " ".join(str(error).replace(str(files.folder), files.name).split())
        raise ModelError(f"{files.name} cannot be loaded: {cause}", param="grader.model") from error
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").get_base_model()
    return model.eval()
