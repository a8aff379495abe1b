"""From conversations and documents to rows, with loss on the replies and their end tokens alone."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from megatune_engine.data.entries import Conversation, Document, Preference
from megatune_engine.data.findings import Note
from megatune_engine.data.limits import MAX_RENDERED_CHARS
from megatune_engine.data.messages import ChatMessage, Tool, link_tool_results, read_messages, read_tools
from megatune_engine.data.rendering import probes
from megatune_engine.data.rendering.encoder import Draft, Encoder, TextPiece
from megatune_engine.data.rendering.sequences import Reply, Sequences, Step
from megatune_engine.data.rendering.spelling import Speller
from megatune_engine.data.rendering.template import ChatTemplate, default_template
from megatune_engine.data.rendering.tool_results import ToolResults
from megatune_engine.data.rendering.turns import Turn, Turns
from megatune_engine.errors import DataError, ModelError

_UNSETTLED_TOKENS = 128  # a margin: appending to a text may merge its last tokens into fewer


class Renderer:
    """Turns messages into a model's tokens. A tokenizer with no chat template is changed to have the default one.

    - `now` is the date for a template that prints it.
    - `more_stop_ids` also end a generated reply, though training never writes them.
    - `vocab_size` is the size of the model's embedding. A tokenizer may have ids past it, which are refused.
    - `own_template` says that the job brought the template, so an error in it blames `chat_template` and not `model`.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        now: datetime | None = None,
        more_stop_ids: Sequence[int] = (),
        vocab_size: int | None = None,
        own_template: bool = False,
    ) -> None:
        self.tokenizer, self.now, self._vocab_size = tokenizer, now, vocab_size
        self.encoder = Encoder(tokenizer)
        self._adds_bos = (
            tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        )
        self.uses_default_template = not tokenizer.chat_template
        if self.uses_default_template:
            if tokenizer.eos_token is None:
                raise ModelError("The tokenizer has neither a chat template nor an end token.", param="model")
            tokenizer.chat_template = default_template(with_bos=self._adds_bos)
        self._template = ChatTemplate(tokenizer, now, is_own=own_template)
        self.shows_calls = self._template.shows_calls
        self._turns = Turns(self._template, self.encoder, tokenizer.eos_token)
        stops = [self._turns.reply_ending.token, self._turns.call_ending.token, tokenizer.eos_token]
        self._stop_ids: dict[str, int] = {s: tokenizer.convert_tokens_to_ids(s) for s in stops if s}
        self.generation_stop_ids = tuple(dict.fromkeys([*self._stop_ids.values(), *more_stop_ids]))
        added = tokenizer.added_tokens_decoder
        more_stops = [added[each].content for each in more_stop_ids if each in added and added[each].special]
        self._stop_texts = list(dict.fromkeys([*self._stop_ids, *more_stops]))
        self._stop_speller = Speller(self.encoder, self._stop_texts)

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """Every token that training puts at an end. The first one ends an ordinary reply."""
        return tuple(self._stop_ids.values())

    def prompt(self, messages: list[ChatMessage], tools: list[Tool] | None = None) -> list[int]:
        """The tokens to generate a reply from. Takes messages and tools in OpenAI's form."""
        return self._encode(self._text(_read(messages, tools), add_generation_prompt=True))

    def conversation(self, messages: list[ChatMessage], tools: list[Tool] | None = None) -> list[int]:
        """The tokens that a reward model scores: exactly those of `apply_chat_template`."""
        return self._encode(self._text(_read(messages, tools), add_generation_prompt=False))

    def tool_results(self) -> ToolResults:
        return ToolResults(self._template, self._turns, self.encoder, self.tokenizer)

    def lone_question(self) -> str:
        """The template's text for a conversation that is a single user message."""
        return self._template.probe([probes.USER])

    def probe_turn(self, message: ChatMessage) -> Turn | None:
        """How `message` would be trained as the reply to the probe's question, or None if it would be refused."""
        tools = probes.TOOLS if "tool_calls" in message else None
        try:
            return self._turns.turn([probes.USER], message, tools, self._turns.has_reasoning(message))
        except DataError:
            return None

    def check_in_vocabulary(self, largest_id: int) -> None:
        if self._vocab_size is not None and largest_id >= self._vocab_size:
            raise DataError(
                f"the token {self.tokenizer.convert_ids_to_tokens(largest_id)} has the id {largest_id}, but the "
                f"model's embedding has only {self._vocab_size} rows. Remove that text, or use another model"
            )

    def draft_prompt(self, prompt: Conversation, note: Note) -> Draft:
        self._note_special_tokens(prompt.messages, note)
        return [TextPiece(self._text(prompt, add_generation_prompt=True), trained=False)]

    def draft_whole(self, conversation: Conversation, note: Note) -> Draft:
        text = self._text(conversation, add_generation_prompt=False)
        reply = conversation.messages[-1]
        self._note_special_tokens([reply], note)
        if any(reply.get(key, "").strip() not in text for key in ("content", "reasoning_content")):
            note("the chat template rewrites or drops part of a reply, and the score is of what it leaves")
        return [TextPiece(text, trained=False)]

    def draft_document(self, document: Document) -> Draft:
        """One start token if the model uses one, and one end token, whether or not the text has them."""
        text, bos, eos = document.text, self.tokenizer.bos_token, self.tokenizer.eos_token
        start = TextPiece("", trained=False, end=self.tokenizer.bos_token_id if self._adds_bos else None)
        end = self._stop_ids.get(eos, self.stop_token_ids[0]) if document.ends else None
        text = text.removeprefix(bos) if self._adds_bos else text
        if eos and document.ends and text.rstrip().endswith(eos):
            text = text.rstrip().removesuffix(eos)
        return [start, TextPiece(text, trained=True, end=end)]

    def draft_conversation(
        self, conversation: Conversation, note: Note, max_seq_len: int | None = None
    ) -> list[Draft]:
        """One draft, or more where the template rewrites history, so that each reply has its true prompt.

        Of the drafts whose prompt alone is longer than `max_seq_len`, all but the first may be left out.
        """
        return list(self._drafts(conversation, note, start=0, thinking=False, max_seq_len=max_seq_len))

    def draft_preference(self, preference: Preference, note: Note) -> list[Draft]:
        """The chosen draft and the rejected one, which open with the same piece; none if a reply is empty."""
        prompt, sides = preference.prompt, (preference.chosen, preference.rejected)
        thinking = any(self._turns.has_reasoning(message) for side in sides for message in side)
        pair = []
        for side in sides:
            conversation = Conversation(prompt.messages + side, prompt.tools)
            all_drafts = self._drafts(conversation, note, start=len(prompt.messages), thinking=thinking)
            drafts = list(islice(all_drafts, 2))
            if len(drafts) > 1:
                raise DataError(
                    "a reply of several turns cannot be one row, as this template rewrites history"
                )
            pair += drafts
        return pair if len(pair) == len(sides) else []

    def _encode(self, text: str) -> list[int]:
        tokens = self.encoder.encode(text)
        self.check_in_vocabulary(max(tokens, default=0))
        return tokens

    def _note_special_tokens(self, messages: list[ChatMessage], note: Note) -> None:
        if any(self.encoder.special_token_pattern.search(_all_text(message)) for message in messages):
            note(
                "a message holds the text of one of the model's special tokens, as if it were already templated"
            )

    def _text(self, conversation: Conversation, *, add_generation_prompt: bool) -> str:
        messages, tools = conversation.messages, conversation.tools
        text = self._template.render(messages, tools, add_generation_prompt=add_generation_prompt)
        self._template.check_nothing_dropped(text, messages, tools)
        return text

    def _drafts(
        self,
        conversation: Conversation,
        note: Note,
        *,
        start: int,
        thinking: bool,
        max_seq_len: int | None = None,
    ) -> Iterator[Draft]:
        messages = conversation.messages
        self._note_special_tokens(messages, note)
        replies = []
        for index in _trained_replies(messages, start, note):
            thinks = thinking or self._turns.has_reasoning(messages[index])
            if thinks and self._template.thinking_switches:
                switches = " and ".join(f"{name}=True" for name in self._template.thinking_switches)
                note(f"reasoning is trained with the template's {switches}, so use that at inference too")
            replies.append(Reply(index, thinks))
        sequences = Sequences(self._turns, conversation)
        characters = 0
        for steps in sequences.split(replies, lambda prompt: self._leaves_no_room(prompt, max_seq_len)):
            characters += len(steps[0].turn.prompt)
            if characters > MAX_RENDERED_CHARS:
                raise DataError(
                    "this model's chat template repeats the history for each reply, which takes over "
                    f"the limit of {MAX_RENDERED_CHARS:,} characters here. Split the conversation"
                )
            yield self._draft(steps, messages)
        if replies:
            prompt, history = sequences.whole_turn(replies[-1]).prompt, messages[: replies[-1].position]
            self._template.check_nothing_dropped(prompt, history, conversation.tools)

    def _leaves_no_room(self, opening: str, max_seq_len: int | None) -> bool:
        """Whether every prompt that opens with this text is longer than `max_seq_len`."""
        if max_seq_len is None:
            return False
        (row,) = self.encoder.rows([[TextPiece(opening, trained=False)]])
        return len(row) > max_seq_len + _UNSETTLED_TOKENS

    def _draft(self, steps: list[Step], messages: list[ChatMessage]) -> Draft:
        draft: Draft = []
        end_token = ""
        for reply, turn in steps:
            draft.append(TextPiece(turn.prompt, trained=False, prefix=end_token))
            after_end_token = turn._replace(prompt=end_token + turn.prompt)
            draft += self._reply_pieces(after_end_token, messages[reply.position])
            end_token = turn.ending.token
        return [*draft, TextPiece(steps[-1].turn.ending.trailer, trained=False, prefix=end_token)]

    def _reply_pieces(self, turn: Turn, message: ChatMessage) -> Draft:
        """A stop token's text inside a reply is spelled out, or the model would learn to stop there."""
        texts = [turn.reply]
        own_text = _all_text(message)  # a stop token that the template writes must stay a token
        if any(stop in own_text for stop in self._stop_texts):
            reply = turn.reply
            for stop in self._stop_texts:  # one at the very end is the end token, given twice
                reply = reply.removesuffix(stop)
            texts = self._stop_speller.split(reply)
        pieces = [TextPiece(text, trained=True, prefix=self.encoder.mid_text_prefix) for text in texts]
        pieces[0] = pieces[0]._replace(prefix=self.encoder.prefix_for(turn.prompt, turn.reply))
        pieces[-1] = pieces[-1]._replace(end=self._stop_ids[turn.ending.token])
        return pieces


def is_empty(message: ChatMessage) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _all_text(message: ChatMessage) -> str:
    """Its content, its reasoning and its calls."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join([message["content"], message.get("reasoning_content", ""), *calls])


def _trained_replies(messages: list[ChatMessage], start: int, note: Note) -> Iterator[int]:
    for index, message in enumerate(messages[start:], start):
        if message["role"] != "assistant" or "weight" in message:
            continue
        if index == 0:
            note("an assistant message that opens the conversation has no prompt, and carries no loss")
        elif is_empty(message):
            note("an empty reply carries no loss")
        else:
            yield index


def _read(messages: list[ChatMessage], tools: list[Tool] | None) -> Conversation:
    return Conversation(link_tool_results(read_messages(messages)), read_tools(tools))
