import hashlib
import json
from dataclasses import asdict

import numpy as np
import pytest

from megatune_engine.data.dataset import segments
from megatune_engine.data.rendering import Renderer
from megatune_engine.errors import DataError
from tests.engine.data.files import assistant, jsonl, prepared, trained_texts, user, write
from tests.engine.data.toy_tokenizers import byte_tokenizer

# A prompt of n characters takes n + 2 tokens, and a reply of n takes n + 1, before an untrained newline.
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
    "{{ '<|end|>\n' if m.role == 'assistant' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> #}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(TEMPLATE)


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_examples_keep_their_order_and_the_summary_counts_them(tmp_path, tokenizer):
    rows = [{"prompt": "ab", "completion": f"{number:04}"} for number in range(1500)]
    reports = []
    dataset = prepared(tmp_path, rows, tokenizer, report=reports.append)
    assert [trained_texts(dataset[i], tokenizer) for i in (0, 1024, -1)] == [
        ["0000<|end|>"],
        ["1024<|end|>"],
        ["1499<|end|>"],
    ]
    assert (len(list(dataset)), len(dataset[:5])) == (1500, 5)
    assert asdict(dataset.summary) == {
        "sha256": hashlib.sha256(jsonl(rows).encode()).hexdigest(),
        "examples": 1500,
        "tokens": 15000,
        "trained_tokens": 7500,
        "desirable": 0,
        "undesirable": 0,
        "truncated": 0,
        "dropped": 0,
        "passed_over": 0,
        "longest_row": 10,
        "longest_example": 10,
        "warnings": (),
    }
    done = [report.done for report in reports]
    assert done == sorted(done)
    assert 0 < done[1] < done[-1] == reports[-1].total == len(jsonl(rows))


def test_segments_spell_the_whole_row(tmp_path, tokenizer):
    (example,) = prepared(tmp_path, [{"prompt": "é?", "completion": "😀 ."}], tokenizer)
    assert segments(example, tokenizer) == [
        {"text": "<|user|>é?<|assistant|>", "trained": False, "row": 0},
        {"text": "😀 .<|end|>", "trained": True, "row": 0},
        {"text": "\n", "trained": False, "row": 0},
    ]


def test_a_character_that_spans_a_border_is_shown_once(tmp_path, tokenizer):
    (example,) = prepared(tmp_path, [{"text": "😀 ok"}], tokenizer)
    assert "".join(segment["text"] for segment in segments(example, tokenizer)) == "😀 ok</s>"


def test_truncation_is_counted_and_adds_no_end_token(tmp_path, tokenizer):
    rows = [
        {"prompt": "ab", "completion": "fit"},
        {"prompt": "ab", "completion": "too long"},
        {"prompt": "abcdef", "completion": "lost"},
        {"messages": [user("a"), assistant("b"), user("long"), assistant("lost")]},
    ]
    dataset = prepared(tmp_path, rows, tokenizer, max_seq_len=8)
    assert [trained_texts(example, tokenizer) for example in dataset] == [
        ["fit<|end|>"],
        ["too "],
        ["b<|end|>"],
    ]
    assert [len(example.rows[0]) for example in dataset] == [8, 8, 5]
    assert (dataset.summary.truncated, dataset.summary.dropped) == (2, 1)
    assert dataset.summary.warnings == (
        "train.jsonl: cut at max_seq_len (8 tokens), with no end token added: 2 rows, at line 2, line 4.",
        "train.jsonl: dropped, because the prompt leaves no room for a reply within max_seq_len (8 tokens): "
        "1 row, at line 3.",
    )


def test_a_file_with_nothing_left_to_train_is_refused(tmp_path, tokenizer):
    with pytest.raises(DataError, match=r"every row was dropped\.\n.*max_seq_len \(4 tokens\)"):
        prepared(tmp_path, [{"prompt": "abc", "completion": "d"}], tokenizer, max_seq_len=4)


def test_empty_rows_are_dropped_and_unused_fields_are_reported(tmp_path, tokenizer):
    rows = [{"prompt": "a", "completion": " "}, {"text": ""}, {"prompt": "a", "completion": "b", "hint": "c"}]
    summary = prepared(tmp_path, rows, tokenizer).summary
    assert (summary.examples, summary.dropped) == (1, 2)
    assert "train.jsonl: training does not use the field 'hint'." in summary.warnings


@pytest.mark.parametrize(
    ("method", "row", "remark"),
    [
        ("supervised", {"messages": [user("a"), assistant("b"), user("c")]}, "after the last reply"),
        ("supervised", {"messages": [user("<|end|>"), assistant("b")]}, "special tokens"),
        ("reinforcement", {"prompt": "<|user|>Sky?<|end|><|assistant|>"}, "already templated"),
        ("supervised", {"prompt": "a", "completion": ["b", "c"]}, "trained as its JSON text"),
        ("reinforcement", {"prompt": " "}, "a prompt is empty"),
        ("dpo", {"chosen": "It is", "rejected": "It was"}, "no prompt field"),
        ("reward_model", pair("a", [assistant("b", reasoning="Hm")], "c"), "drops part of a reply"),
    ],
)
def test_a_doubtful_row_is_kept_with_a_warning(tmp_path, tokenizer, method, row, remark):
    (warning,) = prepared(tmp_path, [row], tokenizer, method).summary.warnings
    assert remark in warning
    assert warning.endswith("1 row, at line 1.")


@pytest.mark.parametrize("length", [6, 7, 8, 14, 30])
def test_a_long_document_is_split_so_that_each_token_is_trained_once(tmp_path, tokenizer, length):
    text = "abcdefghijklmnopqrstuvwxyz0123"[:length]
    dataset = prepared(tmp_path, [{"text": text}], tokenizer, max_seq_len=8)
    assert "".join(trained_texts(dataset[0], tokenizer)) == text[1:] + "</s>"
    assert dataset.summary.longest_row == min(8, length + 1)
    assert dataset.summary.truncated == 0


def test_plain_text_ends_once(tmp_path, tokenizer):
    dataset = prepared(tmp_path, write(tmp_path, "book.txt", "A line.\n" * 1200), tokenizer)
    assert [int(example.rows[0].tokens[-1] == tokenizer.eos_token_id) for example in dataset] == [0, 0, 1]


def test_a_dpo_pair_shares_its_prompt_tokens_and_trains_only_the_last_replies(tmp_path, tokenizer):
    prompt = [user("a"), assistant("b"), user("c")]
    (example,) = prepared(tmp_path, [pair(prompt, "\nyes", "no")], tokenizer, "dpo")
    assert trained_texts(example, tokenizer) == ["\nyes<|end|>", "no<|end|>"]
    for row in example.rows:
        assert row.tokens[: row.trained.argmax()].tolist() == Renderer(tokenizer).prompt(prompt)


@pytest.mark.parametrize("method", ["dpo", "reward_model"])
def test_a_pair_that_truncation_empties_or_makes_identical_is_dropped(tmp_path, tokenizer, method):
    rows = [
        pair("ab", "y", "n"),
        pair("ab", "yes indeed", "n"),
        pair("ab", "same, yes", "same, no"),
        pair("abcdef", "y", "n"),
        pair("ab", "y", "y"),
        pair("ab", "y", ""),
    ]
    dataset = prepared(tmp_path, rows, tokenizer, method, max_seq_len=8)
    assert (len(dataset), dataset.summary.truncated, dataset.summary.dropped) == (2, 1, 4)
    assert tokenizer.decode(dataset[1].rows[0].tokens).endswith("yes ")


def test_a_reward_models_rows_are_exactly_what_apply_chat_template_gives(tmp_path, tokenizer):
    (example,) = prepared(tmp_path, [pair("a", "yes\n", " no")], tokenizer, "reward_model")
    assert trained_texts(example, tokenizer) == ["yes\n<|end|>\n", " no<|end|>\n"]
    for row, reply in zip(example.rows, ("yes\n", " no"), strict=True):
        messages = [user("a"), assistant(reply)]
        expected = tokenizer.apply_chat_template(messages)["input_ids"]
        assert row.tokens.tolist() == expected == Renderer(tokenizer).conversation(messages)


def test_a_reinforcement_example_is_an_uncut_prompt_and_its_item(tmp_path, tokenizer):
    rows = [{"question": "2+2", "answer": 4.5}, {"question": "a long one", "answer": 1}]
    dataset = prepared(tmp_path, rows, tokenizer, "reinforcement", max_seq_len=8)
    ((row,), item) = dataset[0].rows, dataset[0].item
    assert tokenizer.decode(row.tokens) == "<|user|>2+2<|assistant|>"
    assert (row.tokens.dtype, row.trained.any()) == (np.int32, False)
    assert json.loads(json.dumps(item)) == {"question": "2+2", "answer": 4.5, "messages": [user("2+2")]}
    assert (len(dataset), dataset.summary.dropped) == (1, 1)
