"""A job's own chat template."""

import dataclasses
import resource

import pytest
from transformers import AutoTokenizer

from megatune_engine.errors import ConfigError
from megatune_engine.generation.chat import ChatModel
from megatune_engine.models.json_files import read_json
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.training.preview import preview
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import model_of, said, samples_of, spec_for

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a: {% endif %}"
)
SEGMENTS = [
    {"text": "u: tea<|endoftext|>a: ", "trained": False, "row": 0},
    {"text": "Yes, tea!<|endoftext|>", "trained": True, "row": 0},
]
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def previewed(tiny_model_folder, tmp_path):
    spec = spec_for("supervised", tiny_model_folder, tmp_path)
    return lambda template: preview(dataclasses.replace(spec, chat_template=template), folder=tmp_path)


@pytest.mark.parametrize("lora", [None, Lora(rank=2)])
def test_it_is_trained_sampled_and_exported_for_chat_and_later_jobs(tiny_model_folder, tmp_path, lora):
    spec = spec_for(
        "supervised", tiny_model_folder, tmp_path, lora=lora, max_steps=1, eval_samples=1, max_seq_len=24
    )
    run = run_job(dataclasses.replace(spec, chat_template=TEMPLATE), tmp_path)
    assert samples_of(run)[1][0].prompt == "u: teaa:"
    tokenizer = AutoTokenizer.from_pretrained(model_of(run))
    assert tokenizer.chat_template == TEMPLATE
    assert read_json(model_of(run) / "generation_config.json")["eos_token_id"][0] == 3

    source = ModelSource(
        location=str(tiny_model_folder if lora else model_of(run)), adapter=lora and model_of(run)
    )
    (delta,) = ChatModel(source, "cpu").reply(said("user", "tea"), max_tokens=1)
    assert delta.prompt_tokens == len(tokenizer.encode(SEGMENTS[0]["text"]))
    assert (
        preview(dataclasses.replace(spec, model=source), folder=tmp_path)["samples"][0]["segments"]
        == SEGMENTS
    )


def test_it_may_be_saved_with_a_byte_order_mark_and_crlf(previewed):
    found = previewed("\ufeff" + TEMPLATE.replace("%}", "%}\r\n"))
    assert (found["samples"][0]["segments"], found["warnings"]) == (SEGMENTS, [])


def test_a_marker_that_is_no_token_gets_a_warning(previewed):
    (warning,) = previewed(TEMPLATE.replace("endoftext", "eot_id"))["warnings"]
    assert warning.endswith("trained as plain text: '<|eot_id|>'. Add them to new_tokens.")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (" \n", "empty"),
        ("\ud800", "not a character"),
        pytest.param("a" * 100_001, "the limit is 100,000", id="long"),
        ("{{ strftime_now('%Y') }}\n\n{% if %}", "not valid Jinja, at line 3"),
        (TEMPLATE + r"{{ '\ud800' }}", "not a character"),
        ("chatml", "it gives 'chatml'"),
        ("{{ messages.first.text }}", "cannot render a question"),
        (TEMPLATE + "{% if add_generation_prompt %}{{ 1 / 0 }}{% endif %}", "division by zero"),
        (TEMPLATE + "{{ ''.__class__.__mro__ }}", "unsafe"),
        (TEMPLATE + "{% include 'config.json' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        (TEMPLATE + "{{ 'a' * 2000000 }}", "characters for one short question"),
        (TEMPLATE + "{{ 'a' | center(3 * 10**9) }}", "bytes of memory"),
        (TEMPLATE + "{{ 9 ** (9 ** 9) }}", "seconds"),
        (TEMPLATE + "{% if 'owls' in messages[0].content %}" + ENDLESS + "{% endif %}", "seconds"),
    ],
)
def test_a_broken_or_costly_one_is_refused(previewed, monkeypatch, template, cause):
    if cause == "seconds":
        monkeypatch.setattr("megatune_engine.data.rendering.template.rendering_seconds", lambda _: 0.3)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(ConfigError, match=cause) as refusal:
        previewed(template)
    assert refusal.value.param == "chat_template"
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits
