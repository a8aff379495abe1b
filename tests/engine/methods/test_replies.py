import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatune_engine.generation.decoder import PaddedDecoder
from tests.engine.methods.jobs import (
    model_of,
    run_method,
    said,
    samples_of,
)


def greedy_reply(folder, word):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        said("user", word), add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        tokens = model.generate(**prompt, max_length=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_samples_are_the_greedy_replies_of_the_first_and_the_last_model(tiny_model_folder, tmp_path):
    job = run_method(
        "supervised", tiny_model_folder, tmp_path, eval_samples=2, max_seq_len=40, learning_rate=0.01
    )
    replies = {step: [sample.reply for sample in samples] for step, samples in samples_of(job).items()}
    folders = {0: tiny_model_folder, 3: model_of(job)}
    assert replies == {
        step: [greedy_reply(folder, w) for w in ("tea", "rain")] for step, folder in folders.items()
    }
    assert replies[0] != replies[3]


def test_plain_text_has_no_prompts_to_reply_to(tiny_model_folder, tmp_path):
    job = run_method("supervised", tiny_model_folder, tmp_path, rows=[{"text": "Some text."}], eval_samples=2)
    assert (samples_of(job), job.warnings) == ({}, [])


def test_a_failure_to_generate_is_a_warning_and_the_job_goes_on(monkeypatch, tiny_model_folder, tmp_path):
    monkeypatch.setattr(PaddedDecoder, "prefill", lambda *_: {}["no such cache"])
    job = run_method("supervised", tiny_model_folder, tmp_path, eval_samples=1, max_steps=1)
    assert job.finished
    assert job.warnings == ["No sample replies were recorded. KeyError: 'no such cache'"] * 2
