"""Rollouts of several turns."""

import dataclasses
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.errors import ConfigError
from megatune_engine.generation.inference_model import InferenceModel
from megatune_engine.generation.parsing import parse_tool_calls
from megatune_engine.reports import Planned, Saved
from megatune_engine.spec import Environment, Lora
from megatune_engine.streaming.engine import Engine
from megatune_engine.training.preview import preview
from testkit.plain_pytorch import assert_same_gradients, plain_scores
from tests.engine.data.files import system, user
from tests.engine.generation.scripts import rig_draws, save_model_wearing
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import samples_of, spec_for

CALL = '<tool_call>\n{"name": "dice", "arguments": {}}\n</tool_call>'
DICE = Environment("""
import random
def call(name, arguments, item, state):
    state["throws"] = state.get("throws", 0) + 1
    return f"{item['prefix']}{state['throws']}:{random.randrange(10, 100)}"
""")
LAST_THROW = {
    "type": "python",
    "source": "def grade(sample, item): return int(sample['messages'][-2]['content'][-2:])",
}
LENGTH = {"type": "python", "source": "def grade(sample, item): return len(sample['messages'])"}
ROWS = [{"messages": [system("Dice."), user("Go")], "prefix": "#"}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, save_model_wearing(folder, "qwen2_5", ("<|im_end|>",))


@pytest.fixture
def job_with(qwen, tmp_path, monkeypatch):
    """The spec of a job whose model writes these turns. Any later turn is its own."""

    def job_with(*turns, model=qwen, grader=LAST_THROW, environment=DICE, **settings):
        folder, tokenizer = model
        scripts = [tokenizer.encode(turn) if isinstance(turn, str) else turn for turn in turns]

        def script(request):
            turn = tokenizer.decode(request.prompt).count("assistant") - 1
            return scripts[turn] if turn < len(scripts) else []

        rig_draws(monkeypatch, script)
        settings = {
            "max_steps": 1,
            "batch_size": 1,
            "group_size": 3,
            "max_new_tokens": 100,
            "beta": 0,
        } | settings
        turns = settings.pop("max_turns", None)
        spec = spec_for(
            "reinforcement", folder, tmp_path, rows=ROWS, validate=False, grader=grader, **settings
        )
        hyperparameters = dataclasses.replace(spec.hyperparameters, max_turns=turns)
        return dataclasses.replace(spec, environment=environment, hyperparameters=hyperparameters)

    return job_with


def test_loss_falls_on_exactly_the_sampled_tokens(job_with, qwen, tmp_path, monkeypatch):
    folder, tokenizer = qwen
    # Tokenized again, these two newlines would be one token.
    first = [*tokenizer.encode("Hm\n"), *tokenizer.encode(f"\n{CALL}<|im_end|>")]
    turns = [first, tokenizer.encode(f"{CALL}<|im_end|>"), tokenizer.encode("Done.<|im_end|>")]
    assert tokenizer.encode(tokenizer.decode(first)) != first
    steps, loads, step, loaded = [], [], Engine.step, InferenceModel.loaded

    def spied_step(engine, rows, objective, **settings):
        steps.append((engine, rows))
        return step(engine, rows, objective, **settings)

    monkeypatch.setattr(Engine, "step", spied_step)
    monkeypatch.setattr(InferenceModel, "loaded", lambda *given: loads.append(1) or loaded(*given))
    run = run_job(job_with(*turns), tmp_path)

    ((engine, rows),), samples = steps, samples_of(run)[1]
    for row, sample in zip(rows, samples, strict=True):
        assert row.tokens[row.trained].tolist() == [token for turn in turns for token in turn]
        assert tokenizer.decode(row.tokens) + "\n" == tokenizer.apply_chat_template(
            ROWS[0]["messages"] + [as_template_takes(message) for message in sample.messages], tokenize=False
        ).replace("Hm\n", "Hm\n\n")
    model, rewards = (
        AutoModelForCausalLM.from_pretrained(folder),
        torch.tensor([each.reward for each in samples]),
    )
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).repeat_interleave(sum(map(len, turns)))
    (-advantages * plain_scores(model, rows)).mean().backward()
    assert_same_gradients(engine, model, tolerance=2e-3)
    assert run.curve("grad_norm")[1] > 0
    assert run.curve("train_logprob_gap")[1] < 1e-5
    assert len(loads) == 1
    assert [run.curve(f"train_{name}")[1] for name in ("turns", "tool_calls", "cut_off_share")] == [3, 2, 0]
    assert run.of(Planned)[0].hyperparameters.max_turns == 4


def as_template_takes(message):
    calls = [{"function": {"name": "dice", "arguments": {}}} for _ in message.get("tool_calls", ())]
    return message | {"tool_calls": calls}


def test_samples_and_graders_get_the_whole_exchange(job_with, tmp_path):
    run = run_job(job_with(f"{CALL}\n{CALL}<|im_end|>", f"{CALL}<|im_end|>", "Done.<|im_end|>"), tmp_path)
    sample = samples_of(run)[1][0]
    roles = [message["role"] for message in sample.messages]
    assert roles == ["assistant", "tool", "tool", "assistant", "tool", "assistant"]
    ids = [call["id"] for message in sample.messages for call in message.get("tool_calls", ())]
    results = [message for message in sample.messages if message["role"] == "tool"]
    assert ids == [each["tool_call_id"] for each in results] == ["call_0", "call_1", "call_2"]
    assert [each["content"][:3] for each in results] == ["#1:", "#2:", "#3:"]
    assert (sample.reply, sample.reward) == ("Done.", int(results[-1]["content"][3:]))


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 2}, 2), ({"max_seq_len": 100}, 1)])
def test_a_call_with_no_turn_or_no_room_left_is_a_cut_off(limit, turns, job_with, tmp_path):
    run = run_job(job_with(*[f"{CALL}<|im_end|>"] * 3, grader=LENGTH, **limit), tmp_path)
    assert [run.curve(f"train_{name}")[1] for name in ("turns", "cut_off_share")] == [turns, 1]
    assert run.curve("train_reward_mean")[1] == 2 * turns - 1


def test_a_failing_tool_is_shown_to_the_model_and_reported(job_with, tmp_path):
    broken = Environment("def call(name, arguments, item, state):\n    return item['absent']")
    run = run_job(job_with(f"{CALL}<|im_end|>", "Oh.<|im_end|>", grader=LENGTH, environment=broken), tmp_path)
    error = "Error: KeyError at line 2: 'absent'"
    assert samples_of(run)[1][0].messages[1]["content"] == error
    assert f"3 of 3 tool calls failed. The first gave: {error}" in run.warnings
    assert run.curve("train_tool_error_share")[1] == 1


def test_half_a_surrogate_pair_in_a_call_is_replaced(job_with, tmp_path):
    name, arguments = r"d\ud83d", r'{"a": "\ud83d"}'
    call = CALL.replace("dice", name)
    run = run_job(job_with(f"{call.replace('{}', arguments)}<|im_end|>", "Done.<|im_end|>"), tmp_path)
    calling, _, last = samples_of(run)[1][0].messages
    assert calling["tool_calls"][0]["function"] == {"name": "d\ufffd", "arguments": '{"a": "\ufffd"}'}
    assert parse_tool_calls(call.replace("{}", json.dumps(arguments))) == calling["tool_calls"]
    assert last["content"] == "Done."


def test_an_environment_that_cannot_load_fails_before_the_weights_do(job_with, tmp_path, monkeypatch):
    monkeypatch.delattr("megatune_engine.training.load_weights")
    with pytest.raises(ConfigError, match="The environment cannot be loaded"):
        run_job(job_with(environment=Environment(f"import absent{DICE.source}")), tmp_path)


def test_a_model_that_calls_no_tool_gets_advice(job_with, tmp_path):
    run = run_job(job_with("No.<|im_end|>", grader=LENGTH), tmp_path)
    assert run.warnings[0].startswith("None of 3 rollouts called a tool.")
    assert samples_of(run)[1][0].messages == ()


def test_a_model_with_no_form_for_calls_writes_them_as_text(job_with, tmp_path):
    tokenizer = save_model_wearing(tmp_path / "model", "llama3", ("<|eot_id|>",))
    run = run_job(
        job_with(f"Well. {CALL}<|eot_id|>", "Done.<|eot_id|>", model=(tmp_path / "model", tokenizer)),
        tmp_path,
    )
    calling, answer, last = samples_of(run)[1][0].messages
    assert (calling["content"], calling["tool_calls"][0]["function"]["name"]) == ("Well.", "dice")
    assert (answer["content"][:3], last["content"]) == ("#1:", "Done.")


@pytest.mark.parametrize(
    ("device", "lora"),
    [
        ("cpu", None),
        ("cpu", Lora(rank=2)),
        pytest.param("cuda", None, marks=[pytest.mark.cuda, pytest.mark.quick]),
    ],
)
def test_a_resumed_job_equals_an_unbroken_one(device, lora, job_with, tmp_path):
    settings = {"max_steps": 2, "checkpoint_interval": 1, "max_new_tokens": 45, "beta": 0.1, "lora": lora}
    spec = job_with(f"{CALL}<|im_end|>", drop_flat_groups=True, **settings)
    unbroken = run_job(spec, tmp_path / "unbroken", device=device)
    resumed = run_job(spec, tmp_path / "resumed", device=device, resume_from=unbroken.of(Saved)[0].folder)
    assert resumed.curve("train_turns")[2] == 2
    assert resumed.curve("grad_norm")[2] > 0
    assert samples_of(resumed)[2] == samples_of(unbroken)[2]
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)


def test_what_cannot_use_tools_is_refused_before_any_weights_load(job_with, tmp_path):
    spec = job_with()
    without_results = "{% for m in messages if m.role != 'tool' %}{{ m.content }}<|im_end|>{% endfor %}"
    refusals = {
        "drops tool results. Give the job a chat_template": {"chat_template": without_results},
        "must define a function call": {"environment": Environment("x = 1")},
    }
    for cause, change in refusals.items():
        with pytest.raises(ConfigError, match=cause) as refusal:
            preview(dataclasses.replace(spec, **change), folder=tmp_path)
        assert refusal.value.param.startswith("environment")
    with pytest.raises(ConfigError, match="max_turns above 1 needs an environment"):
        job_with(max_turns=2, environment=None)
    with pytest.raises(ConfigError, match="With max_turns at 1"):
        job_with(max_turns=1)
