"""What the sampler is asked for, and what it gives."""

from dataclasses import dataclass, field

from megatune_engine.generation.parsing import FinishReason

DEFAULT_CHAT_TOKENS = 2048  # the longest reply in a chat that sets no limit


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_new_tokens: int
    seed: int = 0  # each request has its own random numbers, so the rest of its batch does not change them

    @property
    def length(self) -> int:
        """The most tokens that the prompt and its reply can come to."""
        return len(self.prompt) + self.max_new_tokens


@dataclass(frozen=True)
class Prediction:
    """The model's own log-probabilities at one position: before penalties, temperature and `top_p`."""

    log_prob: float  # of the token that was picked
    likeliest: list[tuple[int, float]]  # tokens and their log-probabilities, the highest first


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    log_probs: list[float] = field(default_factory=list)  # of `tokens`, after penalties and temperature
    stopped: bool = False  # by a stop token, and not by the limit
    predictions: list[Prediction] = field(default_factory=list)  # only with `Sampling.top_logprobs`

    def has_ended(self, request: Request) -> bool:
        return self.stopped or len(self.tokens) >= request.max_new_tokens

    @property
    def written(self) -> list[int]:
        """The tokens before the stop token."""
        return self.tokens[:-1] if self.stopped else self.tokens

    @property
    def finish_reason(self) -> FinishReason:
        """Meaningful only once the reply has ended."""
        return "stop" if self.stopped else "length"
