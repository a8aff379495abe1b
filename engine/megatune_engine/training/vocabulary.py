"""Gives a model the job's own chat template and tokens."""

import dataclasses
import re
from datetime import datetime

from megatune_engine.data.findings import excerpt
from megatune_engine.data.rendering import Renderer
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.new_tokens import find_new_tokens
from megatune_engine.spec import JobSpec

_MARKER = re.compile(r"<\|\w{1,40}\|>")
_NAMES_SHOWN = 5


def customized(files: ModelFiles, spec: JobSpec, now: datetime | None) -> tuple[ModelFiles, Renderer]:
    """The model as the job sees it, and its renderer."""
    if spec.chat_template:
        files = dataclasses.replace(files, chat_template=spec.chat_template.removeprefix("\ufeff"))
    if not (tokens := spec.new_tokens and find_new_tokens(files.load_tokenizer(), spec.new_tokens)):
        return files, renderer_for(files, now)
    files = dataclasses.replace(files.with_vocab_size(tokens[-1].id + 1), new_tokens=tokens)
    renderer = renderer_for(files, now)
    # Only the tokens that open or close a turn are marked special, since servers strip special tokens from replies.
    framing = {*renderer.stop_token_ids, *renderer.encoder.encode(renderer.lone_question())}
    marked = tuple(dataclasses.replace(token, special=token.id in framing) for token in tokens)
    if marked == tokens:
        return files, renderer
    files = dataclasses.replace(files, new_tokens=marked)
    return files, renderer_for(files, now)


def vocabulary_warnings(files: ModelFiles, spec: JobSpec, renderer: Renderer) -> list[str]:
    """`files` and `renderer` are from `customized`."""
    warnings, added = [], {token.text for token in files.new_tokens}
    if known := [text for text in spec.new_tokens if text not in added]:
        warnings.append(
            f"These new_tokens are tokens of {files.name} already, and stay as they are: {_names(known)}."
        )
    markers = dict.fromkeys(_MARKER.findall(spec.chat_template or ""))
    if split := [marker for marker in markers if len(renderer.encoder.encode(marker)) > 1]:
        warnings.append(
            f"chat_template has markers that are not tokens of {files.name}, and are trained as plain text: "
            f"{_names(split)}. Add them to new_tokens."
        )
    return warnings


def _names(texts: list[str]) -> str:
    more = f" and {len(texts) - _NAMES_SHOWN:,} more" if len(texts) > _NAMES_SHOWN else ""
    return ", ".join(map(excerpt, texts[:_NAMES_SHOWN])) + more
