"""A sequence classifier in host memory, which borrows the GPU while it scores."""

from datetime import datetime
from itertools import groupby
from typing import Any

import torch

from megatune_engine.data.messages import ChatMessage
from megatune_engine.data.rendering import Renderer
from megatune_engine.errors import ConfigError, DataError, ModelError
from megatune_engine.generation.budget import SteadyBudget
from megatune_engine.generation.inference_memory import context_length
from megatune_engine.generation.inference_model import InferenceModel, forward_only
from megatune_engine.generation.parsing import without_surrogates
from megatune_engine.graders.classifier_loading import load_classifier
from megatune_engine.graders.grades import GradingError
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import is_reward_model
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.reports import Progress, Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.store.decoding import WeightDecoder
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import compute_dtype, open_streams


class Classifier:
    def __init__(self, source: ModelSource, device: str, report: Reporter, now: datetime | None) -> None:
        files = locate_classifier(source)
        self._files = files
        self._report = report
        streams = open_streams(device, report)
        self._tokenizer = files.load_tokenizer()
        self._renderer = Renderer(self._tokenizer, now=now) if self._tokenizer.chat_template else None
        dtype = compute_dtype(on_gpu=streams.device.type == "cuda")
        skeleton, store = load_classifier(files, dtype, report)
        self._feed = WeightFeed(store, streams, decoder=WeightDecoder(report))
        self._model = InferenceModel(skeleton, streams.device)
        self._budget = SteadyBudget(streams.device)
        self._config = self._model.module.config
        if files.source.adapter:  # the base model's own padding may be the token that ends a turn
            self._config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._max_tokens = min(context_length(self._config), self._tokenizer.model_max_length)

    def encode_text(self, text: str) -> list[int]:
        """A text that is too long loses its end."""
        text = without_surrogates(text)
        if tokens := self._tokenizer(text, truncation=True, max_length=self._max_tokens)["input_ids"]:
            return tokens
        raise GradingError("The reward model's input is empty.", "sample_parse")

    def encode_exchange(
        self, prompt: list[ChatMessage], tools: Any, exchange: list[ChatMessage]
    ) -> list[int]:
        """The whole conversation through the model's own chat template, as in a reward model's training.

        `exchange` is the messages that follow `prompt`, and its reasoning is left out. A model with no template reads
        only `exchange`. A conversation that is too long loses its start.
        """
        if self._renderer is None:
            return self.encode_text("\n".join(map(_with_calls_as_text, exchange)))
        shown = _without_reasoning(exchange) if self._renderer.shows_calls else _as_plain_turns(exchange)
        try:
            tokens = self._renderer.conversation([*prompt, *shown], tools)
        except DataError as error:
            raise GradingError(str(error), "other") from None
        return tokens[-self._max_tokens :]

    def score(self, rows: list[list[int]], label: str | None) -> list[float]:
        """A single output as it is, or the probability of `label` among several."""
        column = label_column(self._files, label)
        longest = max(map(len, rows))
        row_bytes = self._model.memory.reading(1, longest)
        placement = self._model.place(
            least=row_bytes, wanted=len(rows) * row_bytes, budget=self._budget.bytes()
        )
        padding = self._config.get_text_config().pad_token_id
        size = 1 if padding is None else placement.working_bytes // row_bytes
        outputs = []
        with self._model.loaded(self._feed, placement), forward_only():
            for start in range(0, len(rows), size):
                outputs.append(self._logits(rows[start : start + size], padding))
                self._report(Progress("generating", start + len(outputs[-1]), len(rows), "rewards"))
        logits = torch.cat(outputs)
        return (logits[:, 0] if column is None else logits.softmax(-1)[:, column]).tolist()

    def _logits(self, rows: list[list[int]], padding: int | None) -> torch.Tensor:
        width, device = max(map(len, rows)), self._model.device
        tokens = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        return self._model.module(input_ids=tokens, attention_mask=mask, use_cache=False).logits.float().cpu()


def _without_reasoning(messages: list[ChatMessage]) -> list[ChatMessage]:
    return [{key: value for key, value in each.items() if key != "reasoning_content"} for each in messages]


def _as_plain_turns(messages: list[ChatMessage]) -> list[ChatMessage]:
    """For a template that knows no tools. Their results become the user's turn."""
    return [
        {"role": "user" if role == "tool" else role, "content": "\n".join(map(_with_calls_as_text, turn))}
        for role, turn in groupby(messages, key=lambda message: message["role"])
    ]


def _with_calls_as_text(message: ChatMessage) -> str:
    calls = ["{name}({arguments})".format_map(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def label_column(files: ModelFiles, label: str | None) -> int | None:
    """Which of a classifier's logits belongs to `label`. None for a model with a single output."""
    columns = {name: column for column, name in (files.config.id2label or {}).items()}
    if files.source.adapter or len(columns) == 1:  # an adapter brings a scalar head of its own
        return None
    if label not in columns:
        raise ConfigError(
            f"{files.source} has several labels. Set the grader's label to one of {', '.join(columns)}.",
            param="grader.label",
        )
    return columns[label]


def is_classifier(files: ModelFiles) -> bool:
    adapter = files.source.adapter
    return Adapter.open(adapter).has_scalar_head if adapter else is_reward_model(files.config)


def locate_classifier(source: ModelSource) -> ModelFiles:
    """Refuses any other kind of model, to which transformers would give a head with random weights."""
    files = locate(source)
    if not is_classifier(files):
        raise ModelError(
            f"{files.name} is neither a reward model nor a sequence classifier.", param="grader.model"
        )
    return files
