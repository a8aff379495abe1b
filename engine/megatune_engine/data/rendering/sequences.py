"""Groups a conversation's replies into sequences, in time that is proportional to the sequences' length.

A reply continues a sequence if its prompt opens with the turn before it. To render every prompt whole is quadratic,
so in a long conversation each reply is rendered in a *window*: the opening, the latest question and recent messages.

Invariant: a sequence that came from windows equals the whole rendering of its last turn. Where it does not, the
template looks further back than a window does, and every prompt is rendered whole.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

from megatune_engine.data.entries import Conversation
from megatune_engine.data.messages import ChatMessage, is_reply
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.turns import Turn, Turns
from megatune_engine.errors import DataError

_WHOLE_MESSAGES = 32  # up to this many, a conversation is always rendered whole
_RECENT_MESSAGES = 10  # a window moves on once it has more than these
_OPENING_MESSAGES = 4
_CONTEXT_CHARS = 1_000  # kept from each end of a message that a window has only as context
_SEARCH_GROWTH = 1.25  # how much further on to look again for the point where prompts become too long
_CACHED_TURNS = 6


class Reply(NamedTuple):
    position: int  # among the messages
    thinking: bool


class Step(NamedTuple):
    """After a sequence's first step, `turn.prompt` is only what follows the end token of the step before."""

    reply: Reply
    turn: Turn


class _WindowError(Exception):
    """The template rendered a window differently from the whole conversation."""


class Sequences:
    def __init__(self, turns: Turns, conversation: Conversation) -> None:
        self._turns = turns
        self._messages, self._tools = conversation.messages, conversation.tools
        self._latest_question = _latest("user", self._messages)
        self._latest_reply = _latest("assistant", self._messages)
        self._uses_windows = True
        self._start = 0  # where the window's recent messages begin. At 0 it is the whole conversation
        self._recent_turns: dict[tuple[int, Reply], Turn] = {}

    def whole_turn(self, reply: Reply) -> Turn:
        return self._turn(0, reply)

    def split(self, replies: Sequence[Reply], is_too_long: Callable[[str], bool]) -> Iterator[list[Step]]:
        """The sequences, in order. Once every remaining prompt `is_too_long`, it yields one more and stops."""
        done, next_search = 0, float(_WHOLE_MESSAGES)
        while done < len(replies):
            rest = replies[done:]
            is_last = False
            if done and rest[0].position > next_search:
                next_search = _SEARCH_GROWTH * rest[0].position
                is_last = all(map(is_too_long, self._openings(rest)))
            sequence = self._sequence(rest)
            yield sequence
            done += len(sequence)
            if is_last:
                self._check_renderable(replies[done - 1 :])
                return

    def _sequence(self, replies: Sequence[Reply]) -> list[Step]:
        try:
            return self._checked_sequence(replies)
        except _WindowError:
            self._uses_windows, self._start = False, 0
            return self._checked_sequence(replies)

    def _checked_sequence(self, replies: Sequence[Reply]) -> list[Step]:
        steps = [Step(replies[0], self.whole_turn(replies[0]))]
        for previous, reply in pairwise(replies):
            before, turn = self._neighbours(previous, reply)
            if not _same_reply(before, steps[-1].turn):
                raise _WindowError
            if not turn.prompt.startswith(seen := _text_of(before)):
                break
            steps.append(Step(reply, turn._replace(prompt=turn.prompt[len(seen) :])))
        if self._start:
            last = self.whole_turn(steps[-1].reply)
            text = "".join(_text_of(step.turn) for step in steps)
            if text != _text_of(last) or not _same_reply(last, steps[-1].turn):
                raise _WindowError
            if len(steps) < len(replies) and self.whole_turn(replies[len(steps)]).prompt.startswith(text):
                raise _WindowError
        return steps

    def _neighbours(self, previous: Reply, reply: Reply) -> tuple[Turn, Turn]:
        """Two replies, rendered in one window."""
        if self._uses_windows and previous.position > max(_WHOLE_MESSAGES, self._start + _RECENT_MESSAGES):
            # One reply earlier, since a turn may open differently after a tool's result.
            self._start = self._latest_reply[previous.position - 1]
        start, question = self._start, self._latest_question[previous.position]
        if self._latest_question[reply.position] > question:
            # A new question makes some templates drop all the reasoning since the one before it.
            start = min(start, question + 1) if question >= _OPENING_MESSAGES else 0
        try:
            return self._turn(start, previous), self._turn(start, reply)
        except DataError:
            self.whole_turn(reply)  # raises the error again, unless only the window has it
            raise _WindowError from None

    def _check_renderable(self, replies: Sequence[Reply]) -> None:
        """A reply that the template loses refuses its row, even where the reply would be cut off."""
        for previous, reply in pairwise(replies):
            with suppress(_WindowError):
                self._neighbours(previous, reply)

    def _openings(self, replies: Sequence[Reply]) -> Iterator[str]:
        """The text that all these replies' prompts open with. It may differ for those with reasoning.

        The first reply's prompt is yielded first: if that fits, the caller stops, and the last one is never rendered.
        """
        yield self.whole_turn(replies[0]).prompt
        for thinking in {reply.thinking for reply in replies}:
            alike = [reply for reply in replies if reply.thinking == thinking]
            prompts = [self.whole_turn(alike[0]).prompt, self.whole_turn(alike[-1]).prompt]
            yield os.path.commonprefix(prompts)  # noqa: RUF071

    def _turn(self, start: int, reply: Reply) -> Turn:
        if (turn := self._recent_turns.pop((start, reply), None)) is None:
            history, tools = self._messages[start : reply.position], self._tools
            if start:  # one tool stands for all, whose definitions no later turn repeats
                history, tools = self._context(start) + history, tools and tools[:1]
            turn = self._turns.turn(history, self._messages[reply.position], tools, reply.thinking)
        self._recent_turns[start, reply] = turn
        if len(self._recent_turns) > _CACHED_TURNS:
            del self._recent_turns[next(iter(self._recent_turns))]
        return turn

    def _context(self, start: int) -> list[ChatMessage]:
        """What stands for the messages before `start`."""
        opening = list(takewhile(lambda message: not is_reply(message), self._messages[:_OPENING_MESSAGES]))
        question = self._latest_question[start]
        latest = [probes.REPLY, self._messages[question]] if question >= len(opening) else []
        return [_shortened(message) for message in opening + latest]


def _latest(role: str, messages: list[ChatMessage]) -> list[int]:
    """For each position, the last one up to it that has this role, or else 0."""
    positions = (at if message["role"] == role else 0 for at, message in enumerate(messages))
    return list(accumulate(positions, max))


def _text_of(turn: Turn) -> str:
    return turn.prompt + turn.reply + turn.ending.token


def _same_reply(turn: Turn, other: Turn) -> bool:
    return turn.reply == other.reply and turn.ending == other.ending


def _shortened(message: ChatMessage) -> ChatMessage:
    content = message["content"]
    if len(content) <= 2 * _CONTEXT_CHARS:
        return message
    return {**message, "content": content[:_CONTEXT_CHARS] + content[-_CONTEXT_CHARS:]}
