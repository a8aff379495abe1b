"""Several choices, penalties and log-probabilities, held against a plain loop over transformers' model."""

import numpy as np
import pytest
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.generation import scheduler
from megatune_engine.generation.chat import ChatModel
from megatune_engine.generation.decoder import PaddedDecoder
from megatune_engine.generation.requests import Request
from megatune_engine.generation.sampling import Sampling
from megatune_engine.spec import ModelSource
from megatune_engine.system.seeds import derive_seed
from testkit.tiny_models import tiny_model, tiny_tokenizer
from tests.engine.generation.test_chat import HELLO, text_of
from tests.engine.generation.test_scheduler import REQUESTS, in_slots

TOKENIZER = tiny_tokenizer()
PROMPT = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def chat(tiny_model_folder):
    return ChatModel(ModelSource(location=str(tiny_model_folder)), "cpu")


@pytest.fixture(scope="module")
def model():
    return tiny_model().eval()


@torch.no_grad()
def plain_loop(model, request, temperature=1.0, presence_penalty=0.0, frequency_penalty=0.0):
    """The reply's tokens, and the model's own log-probabilities before each."""
    random, tokens, log_probs = np.random.default_rng(request.seed), [], []
    while len(tokens) < request.max_new_tokens and TOKENIZER.eos_token_id not in tokens:
        logits = model(torch.tensor([[*request.prompt, *tokens]])).logits[0, -1].double()
        log_probs.append(logits.log_softmax(0))
        for token in set(tokens):
            logits[token] -= tokens.count(token) * frequency_penalty + presence_penalty
        totals = (logits / (temperature or 1)).softmax(0).cumsum(0)
        tokens.append(int((totals <= random.random()).sum() if temperature else logits.argmax()))
    return tokens, log_probs


def plain_text(model, seed, max_tokens, **sampling):
    tokens, _ = plain_loop(model, Request(PROMPT, max_tokens, seed), **sampling)
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def by_choice(deltas):
    choices = {}
    for delta in deltas:
        choices.setdefault(delta.index, []).append(delta)
    return [choices[index] for index in range(len(choices))]


def texts(deltas):
    return [text_of(own) for own in by_choice(deltas)]


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, pick = [], Sampling.pick
    monkeypatch.setattr(
        Sampling, "pick", lambda self, logits, draws: sizes.append(len(logits)) or pick(self, logits, draws)
    )
    return sizes


def test_choices_share_their_passes_and_the_first_is_the_reply_to_n_1(chat, model, batch_sizes):
    choices = texts(chat.reply(HELLO, n=3, seed=5, max_tokens=10))
    assert batch_sizes == [3] * 10
    seeds = [derive_seed(5), derive_seed(5, 1), derive_seed(5, 2)]
    assert choices == [plain_text(model, seed, 10) for seed in seeds]
    assert choices[:1] == texts(chat.reply(HELLO, seed=5, max_tokens=10))
    assert len({*choices, *texts(chat.reply(HELLO, n=3, max_tokens=10))}) == 6


def test_choices_that_do_not_fit_together_take_turns(chat, monkeypatch, batch_sizes):
    together = texts(chat.reply(HELLO, n=5, seed=1, max_tokens=4))
    batch_sizes.clear()
    monkeypatch.setattr(chat, "_working_bytes", chat._model.memory.answering([Request(tuple(PROMPT), 4)] * 2))
    assert texts(chat.reply(HELLO, n=5, seed=1, max_tokens=4)) == together
    assert batch_sizes == [2] * 8 + [1] * 4


def test_a_stop_string_ends_only_its_own_choice_and_frees_its_row(chat, batch_sizes):
    whole = texts(chat.reply(HELLO, n=3, seed=5, max_tokens=20))
    stop = next(letter for letter in whole[1] if letter not in whole[0] + whole[2])
    batch_sizes.clear()
    choices = by_choice(chat.reply(HELLO, n=3, seed=5, max_tokens=20, stop=[stop]))
    assert list(map(text_of, choices)) == [whole[0], whole[1].partition(stop)[0], whole[2]]
    assert [own[-1].finish_reason for own in choices] == ["length", "stop", "length"]
    assert sum(own[-1].completion_tokens for own in choices) == sum(batch_sizes) < 60


def test_running_out_of_memory_blames_n(chat, monkeypatch):
    def advance(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PaddedDecoder, "advance", advance)
    with pytest.raises(CapacityError, match=r"cannot hold 3 choices at once\. Send a smaller n"):
        list(chat.reply(HELLO, n=3, seed=5))


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.05},
        {"presence_penalty": -0.6, "frequency_penalty": 0.3},
        {"presence_penalty": -2.0, "frequency_penalty": -1.0, "temperature": 0.7},
    ],
)
def test_penalties_follow_openais_formula(chat, model, penalties):
    sampling = {"temperature": 0} | penalties
    choices = texts(chat.reply(HELLO, n=2, seed=3, max_tokens=24, **sampling))
    assert choices == [
        plain_text(model, seed, 24, **sampling) for seed in (derive_seed(3), derive_seed(3, 1))
    ]
    assert choices != texts(
        chat.reply(HELLO, n=2, seed=3, max_tokens=24, temperature=sampling["temperature"])
    )


def test_in_refilled_slots_each_row_has_its_own_penalties_and_predictions(model):
    settings = {"temperature": 0.5, "presence_penalty": -2.0, "frequency_penalty": 0.4}
    sampling = Sampling(stop_token_ids=(TOKENIZER.eos_token_id,), top_logprobs=3, **settings)
    running = scheduler.Scheduler(in_slots(model, 3), sampling, 3)
    replies = [running.submit(request) for request in REQUESTS[:8]]
    while running.unfinished:
        running.step()
    for request, reply in zip(REQUESTS, replies, strict=False):
        tokens, log_probs = plain_loop(model, request, **settings)
        assert reply.tokens == tokens
        for token, row, prediction in zip(tokens, log_probs, reply.predictions, strict=True):
            assert prediction.log_prob == pytest.approx(row[token].item(), abs=1e-5)
            assert [token for token, _ in prediction.likeliest] == row.topk(3).indices.tolist()


def test_logprobs_are_the_models_own_whatever_the_sampling(chat, model):
    sampling = {"temperature": 0.6, "presence_penalty": -1.5}
    _, second = by_choice(chat.reply(HELLO, n=2, seed=2, max_tokens=16, top_logprobs=4, **sampling))
    entries = [entry for delta in second for entry in delta.logprobs]
    tokens, log_probs = plain_loop(model, Request(PROMPT, 16, derive_seed(2, 1)), **sampling)
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == text_of(
        second
    )
    for entry, token, row in zip(entries, tokens, log_probs, strict=True):
        assert entry["logprob"] == pytest.approx(row[token].item(), abs=1e-5)
        likeliest = [top["logprob"] for top in entry["top_logprobs"]]
        assert likeliest == pytest.approx(row.topk(4).values.tolist(), abs=1e-5)


def test_a_request_without_them_does_no_work_for_penalties_or_logprobs(chat, monkeypatch):
    monkeypatch.delattr(Sampling, "penalized")
    monkeypatch.delattr(scheduler, "predictions")
    assert [delta.logprobs for delta in chat.reply(HELLO, seed=5, max_tokens=3)] == [[]] * 3
