"""Chat through the real SDK and the real engine, on one tiny model that stays loaded."""

import json
import re
import typing

import openai
import pytest
import torch
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from transformers import AutoModelForCausalLM, AutoTokenizer

from testkit.processes import ROOT
from testkit.service import run_service
from tests.engine.data.files import TOOLS, user
from tests.engine.generation.scripts import save_model_wearing
from tests.terminal import Terminal

SETUP = """
import megatune_worker.inference_runner as runner
Child = runner.Child
runner.Child = lambda _, *arguments: Child("tests.api.routes.parrot:serve", *arguments)
"""
REQUEST = {"model": "tiny", "messages": [user("Hello")], "max_tokens": 12, "seed": 7}
SDK_FIELDS = typing.get_type_hints(CompletionCreateParamsStreaming).keys()

ONLY_NULL = {"audio", "moderation", "prediction", "reasoning_effort", "web_search_options"}
DO_NOTHING = {
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "max_completion_tokens": 12,
    "metadata": {"team": "a"},
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit", "ttl": "30m"},
    "prompt_cache_retention": "in_memory",
    "response_format": {"type": "text"},
    "safety_identifier": "a",
    "service_tier": "auto",
    "stop": [],
    "store": False,
    "stream": False,
    "stream_options": {"include_usage": False, "include_obfuscation": False},
    "temperature": 1,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1,
    "user": "a",
    "verbosity": "medium",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model_wearing(folder / "tiny", "qwen3")
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory, models):
    options = {"models_dir": models, "environment": {"HF_HUB_OFFLINE": "1"}, "workers": 0}
    with run_service(tmp_path_factory.mktemp("chat"), **options) as service:
        service.add_worker(setup=SETUP).wait_until_ready()
        yield service


@pytest.fixture(scope="module")
def completions(service):
    return service.openai().copy(_extra_kwargs={"_strict_response_validation": True}).chat.completions


@pytest.fixture
def megatune(service, tmp_path, monkeypatch, capsys):
    terminal = Terminal(tmp_path, monkeypatch, capsys)
    terminal.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
    return terminal


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    said = getattr(choice.message, "reasoning_content", None), choice.message.content or "", calls
    return choice.index, said, choice.finish_reason, choice.logprobs and choice.logprobs.model_dump()


def whole_and_streamed(completions, **request):
    """The reply, once the SDK's stream helper has put the same one together."""
    whole = completions.create(**request)
    with completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
        if all(choice.finish_reason != "length" for choice in whole.choices):  # for which the SDK raises
            streamed = stream.get_final_completion()
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    assert streamed.usage == whole.usage
    return whole


def test_every_field_of_the_sdk_is_taken_at_null_and_at_its_do_nothing_value(completions):
    assert DO_NOTHING.keys() | ONLY_NULL | REQUEST.keys() == SDK_FIELDS
    assert (
        DO_NOTHING["stream_options"].keys() == typing.get_type_hints(ChatCompletionStreamOptionsParam).keys()
    )
    plain = completions.create(**REQUEST)
    assert (bool(plain.choices[0].message.content), plain.choices[0].logprobs) == (True, None)
    for fields in (DO_NOTHING, dict.fromkeys(SDK_FIELDS)):
        assert completions.create(**fields | REQUEST).choices == plain.choices


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"audio": {"voice": "alloy", "format": "wav"}}, "Leave this field out."),
        ({"function_call": {"name": "tide"}}, 'Send "auto" or "none".'),
        ({"functions": [{"name": "tide"}]}, "only in tools. Send []."),
        ({"logit_bias": {"7": 100}}, "Send {}."),
        ({"modalities": ["text", "audio"]}, 'Send ["text"].'),
        ({"moderation": {"model": "omni-moderation-latest"}}, "Leave this field out."),
        ({"prediction": {"type": "content", "content": "Hi"}}, "Leave this field out."),
        ({"reasoning_effort": "high"}, "Leave this field out."),
        ({"response_format": {"type": "json_object"}}, 'in the messages. Send {"type": "text"}.'),
        ({"service_tier": "flex"}, 'Send "auto" or "default".'),
        ({"stream_options": {"include_obfuscation": True}}, "Send false."),
        ({"tool_choice": "required"}, 'Send "auto" or "none".'),
        ({"tool_choice": {"type": "function", "function": {"name": "tide"}}}, 'Send "auto" or "none".'),
        ({"tools": [{"type": "custom", "custom": {"name": "tide"}}]}, 'whose type is "function".'),
        ({"verbosity": "low"}, 'Send "medium".'),
        ({"web_search_options": {}}, "Leave this field out."),
        ({"top_logprobs": 2}, "Send logprobs: true with it."),
        ({"top_logprobs": 21, "logprobs": True}, "equal to 20."),
        (
            {"logprobs": True, "top_logprobs": 20, "n": 24, "max_tokens": None},
            "n, max_tokens or top_logprobs.",
        ),
        ({"n": 129}, "equal to 128."),
        ({"presence_penalty": 2.5}, "equal to 2."),
    ],
)
def test_what_is_not_done_is_refused_with_the_field_and_what_to_send(completions, fields, advice):
    with pytest.raises(openai.BadRequestError) as refusal:
        completions.create(**REQUEST | fields)
    name, message = next(iter(fields)), refusal.value.body["message"]
    assert refusal.value.param.startswith(name)
    assert (message.startswith(name), message.endswith(advice)) == (True, True), message


def test_choices_differ_and_their_usage_adds_up(completions):
    request = REQUEST | {"logprobs": True, "top_logprobs": 2}
    one, three = completions.create(**REQUEST), whole_and_streamed(completions, **request, n=3)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in three.choices}) == 3
    assert three.choices[0].message == one.choices[0].message
    prompt = one.usage.prompt_tokens
    assert three.usage.to_dict() == {
        "prompt_tokens": prompt,
        "completion_tokens": 36,
        "total_tokens": prompt + 36,
    }


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_negative_penalty_makes_a_reply_repeat_itself(completions, penalty):
    reply = whole_and_streamed(completions, **REQUEST, temperature=0.1, logprobs=True, **{penalty: -2})
    first, *others = (entry.token for entry in reply.choices[0].logprobs.content)
    assert others == [first] * 11
    (plain,) = completions.create(**REQUEST, temperature=0.1, logprobs=True).choices
    assert len({entry.token for entry in plain.logprobs.content}) > 1


def test_logprobs_are_transformers_own_for_the_answer_between_reasoning_and_calls(completions, models):
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "%s"}}\n</tool_call>'
    before, answer = "<think>\nHm.\n</think>\n\n", "猫!"
    messages = [user(f"Say {before}{answer}\n{call % 'Brest'}\n{call % 'Cork'}")]
    request = {"model": "tiny", "messages": messages, "tools": TOOLS, "logprobs": True, "top_logprobs": 3}
    _, choice = whole_and_streamed(completions, **request, n=2, temperature=0.5).choices
    calls = [("tide", json.dumps({"port": port})) for port in ("Brest", "Cork")]
    assert summary(choice)[1:3] == (("Hm.", answer, calls), "tool_calls")

    tokenizer = AutoTokenizer.from_pretrained(models / "tiny")
    prompt = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    tokens = tokenizer.encode(answer)
    with torch.no_grad():
        inputs = torch.tensor([prompt + tokenizer.encode(before + answer)[:-1]])
        logits = AutoModelForCausalLM.from_pretrained(models / "tiny")(inputs).logits[0, -len(tokens) :]
    entries = choice.logprobs.content
    assert [entry.bytes for entry in entries] == [[byte] for byte in answer.encode()]
    for entry, token, row in zip(entries, tokens, logits.log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-5)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            row.topk(3).values.tolist(), abs=1e-5
        )

    (single,) = whole_and_streamed(completions, **request, parallel_tool_calls=False).choices
    assert summary(single)[1] == ("Hm.", answer, calls[:1])


def test_the_command_sends_its_flags(completions, megatune):
    flags = "--seed 7 --max-tokens 12 --temperature 0.3 -n 2 --presence-penalty -1 --frequency-penalty 0.5"
    fields = {"temperature": 0.3, "n": 2, "presence_penalty": -1, "frequency_penalty": 0.5}
    reply = completions.create(**REQUEST, **fields, logprobs=True, top_logprobs=1)
    assert (
        megatune(f"chat tiny Hello {flags} --top-logprobs 1 --json").json["choices"]
        == reply.to_dict()["choices"]
    )
    assert "--n needs a MESSAGE" in megatune("chat tiny -n 2", exits=2).err


def test_the_command_shows_choices_and_logprobs(completions, megatune):
    assert megatune("chat tiny 'Say Hi' -n 2").out == "--- Reply 1 of 2\nHi\n--- Reply 2 of 2\nHi\n"
    reply, header, *rows = map(str.split, megatune("chat tiny 'Say aé' --top-logprobs 2").out.splitlines())
    assert (reply, header) == (["aé"], ["Token", "Probability", "Logprob", "Likeliest"])
    assert [row[0] for row in rows] == ["'a'", r"b'\xc3'", r"b'\xa9'"]
    (choice,) = completions.create(model="tiny", messages=[user("Say aé")], logprobs=True).choices
    assert [row[2] for row in rows] == [f"{entry.logprob:.3f}" for entry in choice.logprobs.content]
    assert megatune("chat tiny 'Say a' --logprobs").out.splitlines()[1].split() == header[:3]


def test_the_manual_names_every_field_and_its_examples_run(service, megatune):
    page = (ROOT / "docs/chat.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    assert not SDK_FIELDS - set(re.findall(r"`(\w+)", page))
    script, command = re.findall(r"```(?:python|bash)\n(.*?)```", page, re.DOTALL)
    exec(script, names := {"client": service.openai()})
    assert len(names["reply"].choices) == 3
    assert megatune(command.removeprefix("megatune") + "--max-tokens 5").out.count("Likeliest") == 3
