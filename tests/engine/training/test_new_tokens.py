"""A job's own tokens, held against transformers and peft."""

import dataclasses

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatune_engine.checkpoints.loading import load_frozen
from megatune_engine.data.order import examples_at
from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.generation.chat import ChatModel
from megatune_engine.graders import parse_grader, run_grader
from megatune_engine.models.hub import locate
from megatune_engine.models.json_files import read_json, write_json
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.training.prepare import prepare_job
from megatune_engine.training.preview import preview
from testkit.plain_pytorch import plain_adamw, plain_scores
from testkit.tiny_models import VOCAB_SIZE, save_tiny_model, tiny_tokenizer
from testkit.tokenizer_layouts import LAYOUTS, TEXT, save_with_layout
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import model_of, said, spec_for

TOKENS = ("<ab>", "<ba>", "Yes")
IDS = list(range(VOCAB_SIZE, VOCAB_SIZE + len(TOKENS)))
ROWS = [{"messages": said("user", f"{n} <ab>") + said("assistant", f"Yes <ba>{n}")} for n in range(6)]
STILL = {"max_steps": 1, "learning_rate": 1e-12}


def spec_with(model, folder, tokens=TOKENS, method="supervised", **settings):
    settings = {"rows": ROWS if method == "supervised" else None} | settings
    return dataclasses.replace(spec_for(method, model, folder, **settings), new_tokens=tokens)


def run_with(model, folder, tokens=TOKENS, **settings):
    return run_job(spec_with(model, folder, tokens, **settings), folder)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def load_adapter(base, adapter):
    model = load(base)
    model.resize_token_embeddings(max(model.config.vocab_size, len(AutoTokenizer.from_pretrained(adapter))))
    return PeftModel.from_pretrained(model, adapter)


def loss_of(model, exported):
    """On `ROWS`, as the exported tokenizer gives them."""
    tokenizer, losses = AutoTokenizer.from_pretrained(exported), []
    for row in ROWS:
        tokens = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"][0, :-1]
        assert tokens[-5:-2].tolist() == [IDS[2], tokenizer.encode(" ")[0], IDS[1]]
        losses.append(
            torch.nn.functional.cross_entropy(model.eval()(tokens[None]).logits[0, -6:-1], tokens[-5:])
        )
    return torch.stack(losses).mean().item()


def test_a_full_fine_tune_starts_from_the_pieces_and_trains_as_pytorch_does(tiny_model_folder, tmp_path):
    model, before = (
        load(model_of(run_with(tiny_model_folder, tmp_path / "start", **STILL))),
        load(tiny_model_folder),
    )
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        table, old = model.get_parameter(name), before.get_parameter(name)
        torch.testing.assert_close(table[:VOCAB_SIZE], old)
        pieces = torch.stack([old[tiny_tokenizer().encode(text)].mean(0) for text in TOKENS])
        assert ((table[IDS] - pieces) / old.std(0)).std(1).tolist() == pytest.approx([0.25] * 3, abs=0.1)
        assert torch.dist(table[IDS[0]], table[IDS[1]]) > 0.2 * old.std(0).norm()

    spec = spec_with(tiny_model_folder, tmp_path, lr_schedule="constant", max_grad_norm=0)
    run, examples = (
        run_job(spec, tmp_path),
        prepare_job(spec, torch.float32, tmp_path, lambda _: None).training,
    )
    optimizer = plain_adamw(list(model.parameters()), 1e-3, 0)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        rows = [examples[index].rows[0] for index in examples_at(step, examples=6, batch_size=2, seed=3)]
        (-plain_scores(model, rows).mean()).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=0, atol=5e-5)


# An untied head; a tied and scaled one; one with a bias; too few spare rows, and enough.
@pytest.mark.parametrize(("family", "spare"), [("llama", 0), ("gemma2", 0), ("phi", 1), ("qwen2", 8)])
def test_every_export_scores_as_the_engine_did(tmp_path, family, spare):
    base, lora = save_tiny_model(tmp_path / "base", family, vocab_size=VOCAB_SIZE + spare), Lora(rank=2)
    whole = run_with(base, tmp_path / "whole")
    apart = run_with(base, tmp_path / "apart", lora=lora)
    merged = run_with(base, tmp_path / "merged", lora=dataclasses.replace(lora, merge=True, train_tokens=()))
    models = [load(model_of(whole)), load_adapter(base, model_of(apart)), load(model_of(merged))]
    for run, model in zip((whole, apart, merged), models, strict=True):
        assert model.config.vocab_size == VOCAB_SIZE + max(spare, len(TOKENS))
        assert loss_of(model, model_of(run)) == pytest.approx(run.curve("valid_loss")[3], abs=2e-5)
    tokens = torch.tensor([[*IDS, 50, 60, *IDS]])
    torch.testing.assert_close(models[1](tokens).logits, models[2](tokens).logits, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def adapted(tiny_model_folder, tmp_path_factory):
    rows = [{"messages": said("user", "<ab>") + said("assistant", "<ba>Yes")}]
    lora = Lora(rank=4, train_tokens=("<|im_end|>",))  # a random head cannot make a frozen token likely
    settings = {"rows": rows, "max_steps": 30, "learning_rate": 2e-2, "validate": False, "lora": lora}
    run = run_with(tiny_model_folder, tmp_path_factory.mktemp("adapted"), **settings)
    return ModelSource(location=str(tiny_model_folder), adapter=model_of(run))


def test_chat_writes_the_tokens_that_an_adapter_learned(adapted):
    deltas = list(ChatModel(adapted, "cpu").reply(said("user", "<ab>"), temperature=0, max_tokens=9))
    assert ("".join(delta.text for delta in deltas), len(deltas), deltas[-1].finish_reason) == (
        "<ba>Yes",
        3,
        "stop",
    )


@pytest.mark.parametrize("lora", [None, Lora(rank=4)])
def test_a_further_job_keeps_an_adapters_tokens_and_adds_its_own(adapted, tmp_path, lora):
    run = run_with(adapted, tmp_path, ("<ab>", "<ab>c"), lora=lora, **STILL)
    assert run.warnings == ["These new_tokens are tokens of tiny already, and stay as they are: '<ab>'."]
    assert AutoTokenizer.from_pretrained(model_of(run)).encode("<ab><ba>Yes<ab>c") == [*IDS, IDS[-1] + 1]
    after = load_adapter(adapted.location, model_of(run)) if lora else load(model_of(run))
    tokens = torch.tensor([[*IDS, 50]])
    expected = load_adapter(adapted.location, adapted.adapter)(tokens).logits
    torch.testing.assert_close(after(tokens).logits[..., :-1], expected, rtol=0, atol=1e-4)


def test_peft_resizes_the_base_by_itself_and_a_row_for_no_token_is_refused(tiny_model_folder, tmp_path):
    run = run_with(tiny_model_folder, tmp_path, lora=Lora(rank=2))
    path = model_of(run) / "adapter_config.json"
    write_json(path, read_json(path) | {"base_model_name_or_path": str(tiny_model_folder)})
    model = AutoPeftModelForCausalLM.from_pretrained(model_of(run))
    assert loss_of(model, model_of(run)) == pytest.approx(run.curve("valid_loss")[3], abs=2e-5)

    write_json(path, read_json(path) | {"trainable_token_indices": [10**9]})
    source = ModelSource(location=str(tiny_model_folder), adapter=model_of(run))
    with pytest.raises(ModelError, match="row for the token 1000000000"):
        load_frozen(locate(source), torch.float32, lambda _: None)


@pytest.mark.parametrize(
    ("method", "lora"), [("dpo", None), ("reinforcement", Lora()), ("reward_model", Lora())]
)
def test_a_job_resumes_bit_for_bit(tmp_path, method, lora):
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16)
    spec = spec_with(base, tmp_path, ("tea", "Yes"), method, lora=lora)
    unbroken, first = run_job(spec, tmp_path / "unbroken"), run_job(spec, tmp_path / "first", stop_after=1)
    resumed = run_job(spec, tmp_path / "second", resume_from=first.last_checkpoint)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)
    assert not [warning for warning in resumed.warnings if "changed" in warning]


def test_a_reward_adapter_grades_as_its_merged_model_does(tiny_model_folder, tmp_path):
    apart, merged = (
        run_with(tiny_model_folder, tmp_path / str(merge), method="reward_model", lora=Lora(merge=merge))
        for merge in (False, True)
    )
    grader = parse_grader({"type": "reward_model", "model": "judge"}, allow_python=False)

    def reward(**source):
        item, models = {"messages": said("user", "Sky?")}, {"judge": ModelSource(**source)}
        return run_grader(grader, item, "Yes", models=models, device="cpu").reward

    expected = pytest.approx(reward(location=str(model_of(merged))), abs=1e-5)
    assert 0 != reward(location=str(tiny_model_folder), adapter=model_of(apart)) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_tokenizer_exports_them_and_only_those_that_frame_a_turn_are_special(tmp_path, layout):
    template = "{% for m in messages %}<|turn|>{{ m.content }}<|stop|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|turn|>{% endif %}"
    base = save_with_layout(tmp_path / "base", layout)
    spec = spec_with(base, tmp_path, ("<|turn|>", "<|stop|>", "<ba>"), **STILL)
    spec = dataclasses.replace(spec, chat_template=template)
    exported = model_of(run_job(spec, tmp_path))
    tokenizer, text = AutoTokenizer.from_pretrained(exported), f"<|turn|>{TEXT} <ba>{TEXT}<|stop|>"
    trained = prepare_job(spec, torch.float32, tmp_path, lambda _: None).renderer.encoder.encode(text)
    assert tokenizer.encode(text, add_special_tokens=False) == trained
    assert tokenizer.decode(trained, skip_special_tokens=True).replace(
        " ", ""
    ) == f"{TEXT}<ba>{TEXT}".replace(" ", "")
    assert read_json(exported / "generation_config.json")["eos_token_id"][0] == trained[-1]


@pytest.mark.parametrize(
    ("family", "tokens", "cause", "param"),
    [
        ("llama", ("<a>", ""), "is empty", "new_tokens[1]"),
        ("llama", ("<a>", "<a>"), "'<a>' 2 times", "new_tokens"),
        ("llama", ("a" * 101,), "the limit is 100", "new_tokens[0]"),
        ("llama", ("café",), "would come back as", "new_tokens"),
        ("gemma4_text", ("<a>",), "vocab_size_per_layer_input", "new_tokens"),
    ],
)
def test_tokens_that_cannot_be_added_are_refused(tmp_path, family, tokens, cause, param):
    with pytest.raises(ConfigError, match=cause) as refusal:
        preview(spec_with(save_tiny_model(tmp_path / "base", family), tmp_path, tokens), folder=tmp_path)
    assert refusal.value.param == param
