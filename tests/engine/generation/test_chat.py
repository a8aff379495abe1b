import pytest
import torch
from peft import LoraConfig, get_peft_model

from megatune_engine.errors import ConfigError
from megatune_engine.generation.chat import ChatModel
from megatune_engine.generation.sampling import Sampling
from megatune_engine.spec import ModelSource
from testkit.tiny_models import tiny_model, tiny_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def chat(tiny_model_folder):
    return ChatModel(ModelSource(location=str(tiny_model_folder)), "cpu")


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


def greedy_reply(model, max_tokens):
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def make_it_say(monkeypatch, text):
    tokens = iter(tiny_tokenizer().encode(f"{text}<|im_end|>"))
    monkeypatch.setattr(Sampling, "pick", lambda *_: (torch.tensor([next(tokens)]), torch.zeros(1)))


def test_a_greedy_reply_is_transformers_own(chat):
    deltas = list(chat.reply(HELLO, temperature=0, max_tokens=12))
    assert text_of(deltas) == greedy_reply(tiny_model(), 12)
    assert [delta.finish_reason for delta in deltas] == [None] * 11 + ["length"]
    assert (deltas[-1].prompt_tokens, deltas[-1].completion_tokens) == (24, 12)


def test_an_adapter_is_applied(tiny_model_folder, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny_model(), config)
    adapted.save_pretrained(tmp_path)
    chat = ChatModel(ModelSource(location=str(tiny_model_folder), adapter=tmp_path), "cpu")
    reply = text_of(chat.reply(HELLO, temperature=0, max_tokens=12))
    assert reply == greedy_reply(adapted, 12) != greedy_reply(tiny_model(), 12)


def test_a_seed_repeats_a_reply(chat):
    first, again, other, unseeded = (
        text_of(chat.reply(HELLO, seed=s, max_tokens=20)) for s in (-1, -1, 2, None)
    )
    assert first == again
    assert len({first, other, unseeded}) == 3


@pytest.mark.parametrize(
    ("said", "stop", "heard"),
    [
        ("naïve 猫 🙂", (), "naïve 猫 🙂"),
        ("one, END two", ["END", "two"], "one, "),
        ("EN ENEND", ["END"], "EN EN"),
        ("almost EN", ["END", ""], "almost EN"),
        ("a猫b", ["猫"], "a"),
    ],
)
def test_deltas_hold_whole_characters_and_no_part_of_a_stop_string(chat, monkeypatch, said, stop, heard):
    make_it_say(monkeypatch, said)
    deltas = list(chat.reply(HELLO, stop=stop))
    assert (text_of(deltas), deltas[-1].finish_reason) == (heard, "stop")


def test_the_context_bounds_prompt_and_reply(chat):
    *_, last = chat.reply([{"role": "user", "content": "a" * 2027}], temperature=0)
    assert (last.prompt_tokens + last.completion_tokens, last.finish_reason) == (2048, "length")
    with pytest.raises(ConfigError, match="context holds 2048"):
        chat.reply([{"role": "user", "content": "a" * 2029}])


@pytest.mark.cuda
@pytest.mark.quick
def test_on_the_gpu_it_replies_and_gives_its_weights_back(tiny_model_folder):
    chat = ChatModel(ModelSource(location=str(tiny_model_folder)), "cuda")
    assert list(chat.reply(HELLO, max_tokens=4, seed=0))[-1].finish_reason
    held = torch.cuda.memory_allocated()
    chat.close()
    assert torch.cuda.memory_allocated() < held
