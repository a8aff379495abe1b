"""Which tokens of a reply get an entry, and their bytes."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.data.rendering import Renderer
from megatune_engine.generation.deltas import DeltaStream
from megatune_engine.generation.logprobs import AnswerLogprobs, Vocabulary
from megatune_engine.generation.requests import Prediction, Reply
from megatune_engine.generation.responses import ReplyParser
from tests.engine.data.files import TOOLS, user
from tests.engine.data.toy_tokenizers import byte_tokenizer, sentencepiece_tokenizer, trl_template
from tests.engine.generation.test_chat_parts import JSON_CALL, XML_CALL

KINDS = ["bytes", "sentencepiece"]


@cache
def model(name, kind):
    template = trl_template(name)
    tokenizer = (
        byte_tokenizer(template)
        if kind == "bytes"
        else sentencepiece_tokenizer(template, prepend_scheme="never")
    )
    renderer = Renderer(tokenizer)
    return tokenizer, ReplyParser(renderer), renderer.prompt([user("Tide?")])


def streamed(name, pieces, kind="bytes", stop=(), tools=None):
    """The answer and its entries, and each piece's positions. An entry's logprob is minus its token's position."""
    tokenizer, parser, prompt = model(name, kind)
    tokens, positions = [], []
    for piece in pieces:
        own = tokenizer.encode(piece, add_special_tokens=False)
        positions.append(list(range(len(tokens), len(tokens) + len(own))))
        tokens += own
    logprobs = AnswerLogprobs(Vocabulary(tokenizer))
    deltas, reply = DeltaStream(0, len(prompt), stop, has_tools=bool(tools), logprobs=logprobs), Reply()
    text, entries = "", []
    for position, token in enumerate([*tokens, tokenizer.eos_token_id]):
        reply.tokens.append(token)
        reply.predictions.append(Prediction(-position, []))
        reply.stopped = position == len(tokens)
        ending = "stop" if reply.stopped else None
        parsed = parser.parse_and_locate(prompt, reply.written, ending, tools=tools, calls=bool(tools))
        delta = deltas.after(reply, *parsed)
        text, entries = text + delta.text, entries + delta.logprobs
        if delta.finish_reason:
            break
    return text, entries, positions


def positions_of(entries):
    return [-entry["logprob"] for entry in entries]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "pieces", "options"),
    [
        ("qwen2_5", ["", "naïve 猫犬 🙂"], {}),
        ("qwen3", ["<think>\nthink 猫\n</think>\n\n", "think"], {}),
        ("qwen3_5_think", ["red\n</think>\n\n", "red"], {}),
        (
            "gptoss",
            ["<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>", "final"],
            {},
        ),
        ("qwen2_5", ["", "a", "<|im_start|>", "<|im_", "", "start|> b"], {}),
        ("qwen2_5", ["", "EN 猫", "犬END"], {"stop": ["犬END", "ENDS"]}),
        ("qwen3_coder", ["", "One moment.", f"\n\n{XML_CALL}"], {"tools": TOOLS}),
        ("qwen2_5", [f"```json\n{JSON_CALL}\n```"], {"tools": TOOLS}),
        ("qwen2_5", ["", '{"tide": 1}'], {"tools": TOOLS}),
        (
            "llama3_1",
            [f"<tool_call>{JSON_CALL}</tool_call>", "<tool_call>oops</tool_call>!"],
            {"tools": TOOLS},
        ),
    ],
)
def test_the_entries_are_those_of_the_answers_tokens(name, pieces, options, kind):
    """Every second piece is part of the answer."""
    text, entries, positions = streamed(name, pieces, kind, **options)
    assert text == "".join(pieces[1::2])
    assert positions_of(entries) == [position for own in positions[1::2] for position in own]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == text.encode()


WORDS = st.lists(
    st.sampled_from(["a", " a", "é", "猫", "🙂", "<", "think>", "\n", " ", "\ufffd"]), max_size=8
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(reasoning=WORDS, answer=WORDS, kind=st.sampled_from(KINDS))
def test_any_answer_after_any_reasoning_has_its_own_tokens(reasoning, answer, kind):
    pieces = ["<think>", *reasoning, "</think>", "b", *answer, "c", "STOP"]
    text, entries, positions = streamed("qwen3", pieces, kind, stop=["STOP"])
    first = len(reasoning) + 2
    assert text == "".join(pieces[first:-1])
    assert positions_of(entries) == list(range(positions[first][0], positions[-1][0]))


def test_a_token_that_a_stop_string_cuts_is_given_whole():
    text, entries, _ = streamed("qwen2_5", ["b a"], "sentencepiece", stop=["a"])
    assert (text, [entry["token"] for entry in entries]) == ("b ", ["b", " a"])


@pytest.mark.parametrize("kind", KINDS)
def test_part_of_a_character_has_its_bytes_and_an_escaped_name(kind):
    _, entries, _ = streamed("qwen2_5", ["é"], kind)
    assert [(entry["token"], entry["bytes"]) for entry in entries] == [("\\xc3", [0xC3]), ("\\xa9", [0xA9])]


def test_a_row_beyond_the_tokenizer_and_an_impossible_token_are_still_json():
    tokenizer, *_ = model("qwen2_5", "bytes")
    entry = Vocabulary(tokenizer).entry(len(tokenizer), float("-inf"))
    assert json.dumps(entry, allow_nan=False) == '{"token": "", "logprob": -9999.0, "bytes": null}'
