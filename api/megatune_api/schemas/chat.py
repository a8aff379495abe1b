"""Chat completions."""

import json
import operator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from megatune_api.schemas.common import RequestModel, ResponseModel
from megatune_core.db.tables import Json
from megatune_core.errors import InvalidRequestError
from megatune_engine.generation.requests import DEFAULT_CHAT_TOKENS

MAX_CHOICES = 128
MAX_LOGPROBS = 1_000_000  # in one reply, since the API may have to hold all of them in memory

FinishReason = Literal["stop", "length", "tool_calls"]

_TokenLimit = Annotated[int | None, Field(ge=1, lt=2**31)]
_Penalty = Annotated[float | None, Field(ge=-2, le=2)]
_Stop = Annotated[
    list[str] | None,
    Field(max_length=4),
    BeforeValidator(
        lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str] | None
    ),
]


def _only(*accepted: Any, why: str) -> AfterValidator:
    """For a feature that MegaTune lacks: accept null and the values that turn it off, and refuse others with `why`."""
    instead = f"Send {' or '.join(map(json.dumps, accepted))}" if accepted else "Leave this field out"

    def check(value: Any) -> Any:
        if value is not None and value not in accepted:
            raise ValueError(f"{why}. {instead}")
        return value

    return AfterValidator(check)


_CallChoice = Annotated[
    str | Json | None,
    _only("auto", "none", why="MegaTune cannot force a call, so ask for it in the messages"),
]


class StreamOptions(RequestModel):
    include_usage: bool | None = None
    include_obfuscation: Annotated[bool | None, _only(False, why="MegaTune does not pad its chunks")] = None


class _IgnoredFields(RequestModel):
    """OpenAI's fields that describe a request, or say how to keep it. None changes the reply."""

    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, str] | None = None
    store: bool | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None


class _UnsupportedFields(RequestModel):
    """OpenAI's fields for what MegaTune does not do."""

    response_format: Annotated[
        Json | None,
        _only({"type": "text"}, why="MegaTune cannot enforce a format, so ask for one in the messages"),
    ] = None
    logit_bias: Annotated[Json | None, _only({}, why="MegaTune does not bias tokens")] = None
    modalities: Annotated[list[str] | None, _only(["text"], why="MegaTune replies only in text")] = None
    audio: Annotated[Json | None, _only(why="MegaTune replies only in text")] = None
    functions: Annotated[list[Json] | None, _only([], why="MegaTune takes functions only in tools")] = None
    function_call: _CallChoice = None
    reasoning_effort: Annotated[
        str | None, _only(why="MegaTune leaves the effort to the model's chat template")
    ] = None
    verbosity: Annotated[
        str | None, _only("medium", why="MegaTune cannot set a reply's detail, so ask for it in the messages")
    ] = None
    prediction: Annotated[Json | None, _only(why="MegaTune does not use predicted outputs")] = None
    moderation: Annotated[Json | None, _only(why="MegaTune has no moderation model")] = None
    web_search_options: Annotated[
        Json | None, _only(why="MegaTune does not search the web, so offer a search function in tools")
    ] = None
    service_tier: Annotated[str | None, _only("auto", "default", why="MegaTune has one tier")] = None


class ChatRequest(_IgnoredFields, _UnsupportedFields):
    model: str = Field(max_length=512)
    messages: list[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello!"}]])
    tools: list[dict[str, Any]] | None = None
    tool_choice: _CallChoice = None
    parallel_tool_calls: bool | None = Field(
        None, description="If false, only a choice's first call is kept."
    )
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty = None
    frequency_penalty: _Penalty = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: _Stop = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[Json] | None) -> list[Json] | None:
        if any("custom" in tool for tool in tools or ()):
            raise ValueError('MegaTune has no custom tools. Send tools whose type is "function"')
        return tools

    def check_logprobs(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError(
                "top_logprobs needs logprobs. Send logprobs: true with it.", param="top_logprobs"
            )
        each_token = (1 + (self.top_logprobs or 0)) if self.logprobs else 0
        if (count := self.choice_count * self.token_limit * each_token) > MAX_LOGPROBS:
            raise InvalidRequestError(
                f"logprobs: {self.choice_count} x {self.token_limit:,} tokens with {each_token} each come to "
                f"{count:,}, and the limit is {MAX_LOGPROBS:,}. Send a smaller n, max_tokens or top_logprobs.",
                param="logprobs",
            )

    @property
    def choice_count(self) -> int:
        return self.n or 1

    @property
    def token_limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens or DEFAULT_CHAT_TOKENS

    def engine_arguments(self) -> Json:
        same = {"n", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop"}
        return self.model_dump(include=same, exclude_none=True) | {
            "messages": self.messages,
            "tools": None if self.tool_choice == "none" else self.tools,
            "max_tokens": self.token_limit,
            "top_logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class Usage(ResponseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatMessage(ResponseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning_content: str | None = Field(None, exclude_if=operator.not_)
    tool_calls: list[dict[str, Any]] | None = None


class TopLogprob(ResponseModel):
    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class Logprobs(ResponseModel):
    content: list[TokenLogprob]
    refusal: None = None


class Choice(ResponseModel):
    index: int
    message: ChatMessage
    logprobs: Logprobs | None = None
    finish_reason: FinishReason


class ChatCompletion(ResponseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
