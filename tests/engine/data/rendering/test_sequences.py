"""A long conversation is rendered in windows. That must save work, and change no token and no mask."""

import pytest

from megatune_engine.data.entries import Conversation
from megatune_engine.data.fitting import fit_conversation
from megatune_engine.data.rendering import Renderer, sequences
from megatune_engine.errors import DataError
from tests.engine.data.conversations import long_conversation
from tests.engine.data.files import assistant, prepared, user
from tests.engine.data.toy_tokenizers import TRL_NAMES, byte_tokenizer, sentencepiece_tokenizer, trl_template

MIXED = {"reasoning": 0.3, "calls": 0.5, "masked": 0.2}


def chatml(content="message.content"):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ " + content + " }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def drafts_or_error(renderer, conversation):
    try:
        return renderer.draft_conversation(conversation, note=lambda _: None)
    except DataError as error:
        return str(error)


def assert_windows_change_nothing(tokenizer, conversation, monkeypatch):
    renderer = Renderer(tokenizer)
    monkeypatch.setattr(sequences, "_WHOLE_MESSAGES", len(conversation.messages))
    whole = drafts_or_error(renderer, conversation)
    monkeypatch.setattr(sequences, "_WHOLE_MESSAGES", 4)
    assert drafts_or_error(renderer, conversation) == whole


def messages_rendered(folder, template, conversation):
    tokenizer = byte_tokenizer(template)
    apply, counts = tokenizer.apply_chat_template, []

    def counting(messages, **options):
        counts.append(len(messages))
        return apply(messages, **options)

    tokenizer.apply_chat_template = counting
    row = {"messages": conversation.messages, "tools": conversation.tools}
    assert len(prepared(folder, [row], tokenizer, max_seq_len=1024)) == 1
    return sum(counts)


@pytest.mark.parametrize("name", TRL_NAMES)
def test_windows_give_what_whole_prompts_give(name, monkeypatch):
    tokenizer = byte_tokenizer(trl_template(name))
    for shares in ({}, MIXED):
        assert_windows_change_nothing(tokenizer, long_conversation(26, **shares), monkeypatch)


def test_windows_keep_the_spaces_of_sentencepiece(monkeypatch):
    tokenizer = sentencepiece_tokenizer(trl_template("mistral"), prepend_scheme="always")
    assert_windows_change_nothing(tokenizer, long_conversation(40), monkeypatch)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("loop.index ~ message.content", id="numbers its messages"),
        pytest.param("message.content ~ ('!' if loop.revindex > 25 else '')", id="rewrites old messages"),
        pytest.param(
            "message.content ~ ('!' if loop.first and 30 < loop.length else '')", id="rewrites its opening"
        ),
    ],
)
def test_a_template_that_sees_past_a_window_is_rendered_whole(content, monkeypatch):
    assert_windows_change_nothing(byte_tokenizer(chatml(content)), long_conversation(60), monkeypatch)


@pytest.mark.parametrize(
    ("name", "shares"), [("smollm2", {}), ("qwen2_5", {"calls": 0.5}), ("qwen3", {}), ("qwen3", MIXED)]
)
def test_ten_times_the_messages_take_about_ten_times_the_work(tmp_path, name, shares):
    usual, tenfold = (
        messages_rendered(tmp_path, trl_template(name), long_conversation(length, **shares))
        for length in (100, 1000)
    )
    assert tenfold < 11 * usual


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [("gemma4_v5", 0.1), ("glm4moe", 0.1), ("gptoss", 0.1), ("qwen2_5", 0.0), ("qwen3", 0.1)],
)
def test_long_runs_of_calls_to_several_tools_stay_in_windows(name, reasoning):
    tokenizer = byte_tokenizer(trl_template(name))
    conversation = long_conversation(120, calls=0.85, reasoning=reasoning)
    turns = Renderer(tokenizer)._turns
    replies = [
        sequences.Reply(position, turns.has_reasoning(message))
        for position, message in enumerate(conversation.messages)
        if "tool_calls" in message
    ]
    splitter = sequences.Sequences(turns, conversation)
    assert sum(map(len, splitter.split(replies, lambda _: False))) == len(replies)
    assert splitter._uses_windows


def test_whole_prompts_would_take_far_more(tmp_path, monkeypatch):
    conversation = long_conversation(200)
    in_windows = messages_rendered(tmp_path, chatml(), conversation)
    monkeypatch.setattr(sequences, "_WHOLE_MESSAGES", 200)
    assert messages_rendered(tmp_path, chatml(), conversation) > 5 * in_windows


@pytest.mark.parametrize("max_seq_len", [20, 700, 1500])
@pytest.mark.parametrize("shares", [{}, MIXED])
def test_only_sequences_that_would_be_cut_away_are_left_out(shares, max_seq_len):
    renderer = Renderer(byte_tokenizer(trl_template("qwen3")))
    conversation = long_conversation(140, **shares)

    def fitted(limit):
        drafts = renderer.draft_conversation(conversation, lambda _: None, limit)
        outcome = fit_conversation(renderer.encoder.rows(drafts), max_seq_len)
        if hasattr(outcome, "reason"):
            return len(drafts), outcome.reason
        rows = [(row.tokens.tolist(), row.trained.tolist()) for row in outcome.example.rows]
        return len(drafts), (rows, outcome.truncated)

    (all_drafts, expected), (fewer_drafts, outcome) = fitted(None), fitted(max_seq_len)
    assert outcome == expected
    assert fewer_drafts < all_drafts


def test_messages_that_the_template_quotes_are_looked_for_together(tmp_path):
    template = chatml("message.content | tojson if message.role == 'user' else message.content")
    usual, tenfold = (
        messages_rendered(tmp_path, template, Conversation([user('"Hi"'), assistant("Hello.")] * turns))
        for turns in (50, 500)
    )
    assert tenfold < 11 * usual


def test_a_message_that_is_dropped_late_in_a_conversation_is_named(tmp_path):
    messages = long_conversation(100).messages
    messages[81] = {**messages[81], "name": "hidden"}
    tokenizer = byte_tokenizer(chatml("'' if message.name == 'hidden' else message.content"))
    with pytest.raises(DataError, match=r"drops message 82 \(user\)"):
        prepared(tmp_path, [{"messages": messages}], tokenizer)
