"""A model's chat template, fed in the form that it understands. It runs in transformers' sandbox, within limits."""

import json
import re
from collections import Counter
from collections.abc import Collection
from datetime import datetime
from functools import lru_cache
from importlib import resources
from typing import Any

from jinja2 import TemplateSyntaxError

from megatune_engine.data.findings import excerpt
from megatune_engine.data.limits import MAX_RENDERED_CHARS, RENDERING_BYTES, rendering_seconds
from megatune_engine.data.messages import ChatMessage, Tool, is_reply
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.resource_limits import OutOfTime, resource_limits
from megatune_engine.errors import ConfigError, DataError, EngineError, ModelError

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_MARK = re.compile(rf"{probes.RESULT}([0-9]{{1,9}})q")
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_PROBE_CHARS = 1_000_000
_DROPS_CALLS = "this model's chat template drops tool calls. Use a model whose template supports them"


def default_template(*, with_bos: bool) -> str:
    source = resources.files(__package__).joinpath("default_template.jinja").read_text(encoding="utf-8")
    return "{{- bos_token -}}\n" + source if with_bos else source


class ChatTemplate:
    """With `now`, a template that prints the date always prints that one.

    One that `is_own` came with the job, and not with the model.
    """

    def __init__(self, tokenizer: Any, now: datetime | None = None, *, is_own: bool = False) -> None:
        self._tokenizer = tokenizer
        self._is_own = is_own
        self._now = now
        self._content_as_parts = False
        self._arguments_as_text = False
        self.thinking_switches: dict[str, bool] = {}
        self._choose_content_form()
        self._choose_argument_form()
        self.shows_calls = probes.ARGUMENT in self.probe([probes.USER, probes.CALL], probes.TOOLS)
        self._shows_tools = probes.FUNCTION in self.probe([probes.USER], probes.TOOLS)
        prompt = self._render_or_refuse([probes.USER], add_generation_prompt=True)
        self.thinking_switches = {
            name: True
            for name in _THINKING_SWITCHES
            if self._render_or_refuse([probes.USER], add_generation_prompt=True, **{name: True}) != prompt
        }
        self.source: str = tokenizer.get_chat_template()

    def render(
        self,
        messages: list[ChatMessage],
        tools: list[Tool] | None = None,
        *,
        add_generation_prompt: bool = False,
        thinking: bool = False,
    ) -> str:
        """`thinking` turns reasoning on, where it is off by default."""
        switches = self.thinking_switches if thinking else {}
        return self._apply(messages, tools=tools, add_generation_prompt=add_generation_prompt, **switches)

    def probe(
        self, messages: list[ChatMessage], tools: list[Tool] | None = None, *, thinking: bool = False
    ) -> str:
        """As `render`, but empty where the template refuses."""
        try:
            return self.render(messages, tools, thinking=thinking)
        except DataError:
            return ""

    def _fault(self, cause: str) -> EngineError:
        """An error that blames the template, and no row."""
        message = f"The chat template {cause}"
        if self._is_own:
            return ConfigError(message, param="chat_template")
        return ModelError(message, param="model")

    def check_nothing_dropped(self, text: str, messages: list[ChatMessage], tools: list[Tool] | None) -> None:
        """Refuse a rendering that lacks a message, a tool call or a tool."""
        if not self.shows_calls and any("tool_calls" in message for message in messages):
            raise DataError(_DROPS_CALLS)
        if tools and not self._shows_tools:
            described = " ".join(message["content"] for message in messages if message["role"] == "system")
            names = [tool["function"]["name"] for tool in tools]
            if any(name not in described for name in names[_count_in_order(names, described) :]):
                raise DataError(
                    "this model's chat template drops tool definitions. Describe the tools in the system "
                    "message, or use a model whose template supports them"
                )
        contents = {
            at: message["content"].strip() for at, message in enumerate(messages) if not is_reply(message)
        }
        # The template may only have moved, quoted or tidied the rest.
        unseen = list(contents)[_count_in_order(contents.values(), text) :]
        shown = self._shown(unseen, messages, tools) if unseen else set()
        for index in unseen:
            if not (index in shown or contents[index] in text or self._shown([index], messages, tools)):
                raise DataError(
                    f"this model's chat template drops message {index + 1} ({messages[index]['role']})"
                )

    def _shown(self, indices: list[int], messages: list[ChatMessage], tools: list[Tool] | None) -> set[int]:
        """Which of these messages the template renders. Each one's content is replaced by a marker to find out."""
        marked = list(messages)
        for index in indices:
            marked[index] = {**messages[index], "content": f"{probes.RESULT}{index}q"}
        return {int(index) for index in _MARK.findall(self.probe(marked, tools))}

    def _apply(self, messages: list[ChatMessage], **options: Any) -> str:
        if self._content_as_parts or self._arguments_as_text:
            messages = [self._adapted(message) for message in messages]
        seconds = rendering_seconds(len(messages))
        try:
            source = _on_date(self._tokenizer.get_chat_template(tools=options.get("tools")), self._now)
            with resource_limits(seconds, RENDERING_BYTES):
                text = self._tokenizer.apply_chat_template(
                    messages, chat_template=source, tokenize=False, **options
                )
        except TemplateSyntaxError as error:
            raise self._fault(
                f"is not valid Jinja, at line {error.lineno}: {excerpt(error.message, 300)}."
            ) from error
        except OutOfTime:
            raise self._fault(
                f"takes more than the limit of {seconds:.0f} seconds to render a conversation."
            ) from None
        except MemoryError:
            raise self._fault(f"takes more than the limit of {RENDERING_BYTES:,} bytes of memory.") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"this model's chat template refuses it: {excerpt(str(error), 300)}") from error
        if len(text) > MAX_RENDERED_CHARS:
            raise self._fault(
                f"writes more than the limit of {MAX_RENDERED_CHARS:,} characters for a conversation."
            )
        if not text.isascii() and _SURROGATE.search(text):
            raise self._fault("writes half a surrogate pair, which is not a character.")
        return str(text)

    def _render_or_refuse(self, messages: list[ChatMessage], **options: Any) -> str:
        """For a probe that every template must take."""
        try:
            text = self._apply(messages, **options)
        except DataError as error:
            cause = excerpt(str(error.__cause__), 300)
            raise self._fault(f"cannot render a question and its answer: {cause}") from error
        if len(text) > _MAX_PROBE_CHARS:
            raise self._fault(f"writes {len(text):,} characters for one short question.")
        return text

    def _adapted(self, message: ChatMessage) -> ChatMessage:
        message = dict(message)
        if self._content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return message

    def _choose_content_form(self) -> None:
        """Most templates take a message's content as text. Some multimodal ones take only a list of parts."""
        exchange = [probes.USER, probes.REPLY]
        if probes.ANSWER in self.probe(exchange):
            return
        self._content_as_parts = True
        if probes.ANSWER not in self.probe(exchange):
            self._content_as_parts = False
            text = excerpt(self._render_or_refuse(exchange))
            raise self._fault(f"cannot render a question and its answer: it gives {text}")

    def _choose_argument_form(self) -> None:
        """Most templates write a call's arguments as JSON. The rest expect a string, and would print a dict's repr."""
        text = self.probe([probes.USER, probes.CALL], probes.TOOLS)
        self._arguments_as_text = probes.ARGUMENT not in text or repr({probes.KEY: probes.ARGUMENT}) in text


@lru_cache
def _on_date(source: str, now: datetime | None) -> str:
    """The template with its date fixed. transformers takes no function, so a macro shadows its `strftime_now`."""
    if now is None or "strftime_now" not in source:
        return source
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{each}', {json.dumps(now.strftime(each))})" for each in directives)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
    # The macro shares the first line, so that errors keep their line numbers. But Jinja drops the newline after
    # a tag, so a template that opens with white space gets a spare one.
    return macro + ("\n" if source[:1].isspace() else "") + source


def check_calls_shown(reply: str, message: ChatMessage) -> None:
    """Each call counts, as some templates write only the first."""
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    counts = Counter(names)
    if any(reply.count(name) < counts[name] for name in set(names[_count_in_order(names, reply) :])):
        raise DataError(_DROPS_CALLS)


def _count_in_order(pieces: Collection[str], text: str) -> int:
    """How many of the first pieces follow one another in `text`. One pass, where a search for each is quadratic."""
    position = 0
    for count, piece in enumerate(pieces):
        if (found := text.find(piece, position)) < 0:
            return count
        position = found + len(piece)
    return len(pieces)


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
