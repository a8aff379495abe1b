import hashlib
import weakref
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from megatune_engine.checkpoints import shards
from megatune_engine.errors import CapacityError, ConfigError, ModelError
from megatune_engine.exporting import capacity
from megatune_engine.exporting.spec import ConversionSpec
from megatune_engine.models.tensor_files import StoredTensor
from megatune_engine.reports import Progress, Saved, SavedFile
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.system import disk_space
from testkit.loaded_models import load, logits_of
from testkit.packed_models import save_packed_model
from testkit.tiny_models import save_tiny_model
from tests.engine.exporting.exports import contents, run_conversion
from tests.engine.jobs import run_job, supervised_spec

LORA, EXPERTS = Lora(rank=2), Lora(rank=2, experts=True)


def merged(base, adapter, folder):
    return run_conversion(base, folder, "merged", adapter).last_checkpoint / "model"


def merged_both_ways(base, folder, dtype=torch.float32, **options):
    """The adapter, and its merge from files, which must be that of the job that trained it."""
    loaded = load(base, dtype, **options).disturb()
    adapter, by_the_job = loaded.save(folder / "adapter"), loaded.save(folder / "job", merge=True)
    model = merged(base, adapter, folder / "export")
    assert contents(model) == contents(by_the_job)
    return adapter, model


@pytest.fixture(scope="module")
def adapter(tiny_model_folder, tmp_path_factory):
    return load(tiny_model_folder, lora=LORA).disturb().save(tmp_path_factory.mktemp("adapter") / "step")


@pytest.mark.parametrize("new_tokens", [(), ("!!", "<sum>")])
def test_the_merge_of_a_jobs_adapter_is_what_the_job_gives_with_lora_merge(
    tiny_model_folder, tmp_path, new_tokens
):
    def train(name, lora):
        spec = supervised_spec(tiny_model_folder, tmp_path, max_steps=2, lora=lora)
        return run_job(replace(spec, new_tokens=new_tokens), tmp_path / name).last_checkpoint

    adapter, by_the_job = train("adapter", LORA), train("job", replace(LORA, merge=True))
    run = run_conversion(tiny_model_folder, tmp_path / "export", "merged", adapter / "model")
    files, expected = contents(run.last_checkpoint / "model"), contents(by_the_job / "model")
    # The two cards differ in that setting, and in the speed that each job had.
    assert {name for name in files | expected if files[name] != expected[name]} == {"README.md", "SHA256SUMS"}
    card, recorded = files["README.md"].decode(), (adapter / "model/README.md").read_text()
    assert card.endswith(recorded[recorded.index("## Metrics") :])
    assert card.partition("## Metrics")[0] == expected["README.md"].decode().partition("## Metrics")[0]

    listed = tuple(
        SavedFile(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in sorted(files.items())
    )
    step = tmp_path / "export/step-000000"
    assert run.of(Saved) == [Saved(0, step, listed, "model", resumable=False, final=True, metrics={})]
    assert list(step.parent.iterdir()) == [step]
    last = run.of(Progress)[-1]
    assert (last.phase, last.done) == ("converting", last.total)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"lora": LORA, "token_ids": [3, 70]}),
        ("qwen2", {"lora": LORA, "token_ids": [3, 70]}),  # its head is tied
        ("gpt2", {"lora": LORA}),  # its weights are transposed
        ("qwen3_moe", {"lora": EXPERTS}),  # its files hold each expert apart
        ("gpt_oss", {"lora": EXPERTS}),  # its files hold stacks
        ("llama", {"lora": LORA, "scalar_head": True}),
    ],
)
def test_a_merge_has_the_weights_that_peft_gives(family, options, tmp_path):
    base = save_tiny_model(tmp_path / "base", family, num_hidden_layers=2)
    adapter, model = merged_both_ways(base, tmp_path, **options)
    auto_class, labels = (AutoModelForCausalLM, {})
    if "scalar_head" in options:
        auto_class, labels = AutoModelForSequenceClassification, {"num_labels": 1}
    theirs = PeftModel.from_pretrained(auto_class.from_pretrained(base, **labels), adapter).merge_and_unload()
    ours = auto_class.from_pretrained(model)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)
    if not labels:
        assert not torch.allclose(logits_of(ours), logits_of(auto_class.from_pretrained(base)), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "stored", "lora"),
    [
        ("llama", torch.bfloat16, LORA),
        ("llama", torch.float16, LORA),
        ("llama", torch.bfloat16, replace(LORA, base_precision="nf4")),
        ("mixtral", torch.bfloat16, replace(EXPERTS, base_precision="fp8")),
        ("gemma3", torch.bfloat16, LORA),  # its vision tower comes along
    ],
)
def test_an_adapter_trained_in_bf16_merges_as_its_job_would(family, stored, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2**15)
    base = save_tiny_model(tmp_path / "base", family, stored)
    _, model = merged_both_ways(base, tmp_path, torch.bfloat16, lora=lora)
    assert (model / "model.safetensors.index.json").is_file()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_packed_base_is_unpacked(family, tmp_path):
    packed, _ = save_packed_model(tmp_path, family)
    _, model = merged_both_ways(packed, tmp_path, lora=EXPERTS)
    assert "quantization_config" not in (model / "config.json").read_text()


def test_an_adapters_head_replaces_that_of_a_reward_model(tiny_model_folder, tmp_path):
    base = load(tiny_model_folder, scalar_head=True).save(tmp_path / "base")
    merged_both_ways(base, tmp_path, lora=LORA, scalar_head=True)


def test_only_a_few_of_the_base_models_tensors_are_in_memory_at_once(
    tiny_model_folder, adapter, tmp_path, monkeypatch
):
    read, tensors, held = StoredTensor.read, [], []

    def watched(stored):
        tensor = read(stored)
        if stored.path.parent == tiny_model_folder:
            tensors.append(weakref.ref(tensor))
            held.append(sum(each() is not None for each in tensors))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", watched)
    merged(tiny_model_folder, adapter, tmp_path)
    assert len(tensors) == 39
    assert max(held) <= 3


@pytest.mark.parametrize(
    ("module", "name", "cause"), [(disk_space, "free_bytes", "disk"), (capacity, "free_host_bytes", "RAM")]
)
def test_too_little_room_is_found_before_the_work(
    tiny_model_folder, adapter, tmp_path, monkeypatch, module, name, cause
):
    monkeypatch.setattr(module, name, lambda *_: 1000)
    monkeypatch.delattr(StoredTensor, "read")
    with pytest.raises(CapacityError, match=cause):
        merged(tiny_model_folder, adapter, tmp_path)


def test_a_second_attempt_replaces_what_the_first_left(tiny_model_folder, adapter, tmp_path):
    first = contents(model := merged(tiny_model_folder, adapter, tmp_path))
    (model / "model.safetensors").write_text("damaged")
    assert contents(merged(tiny_model_folder, adapter, tmp_path)) == first


@pytest.mark.parametrize("damaged", ["base", "adapter"])
def test_damaged_weights_are_not_shipped(tiny_model_folder, tmp_path, damaged):
    base = load(tiny_model_folder).save(tmp_path / "base")
    adapter = load(base, lora=LORA).save(tmp_path / "adapter")
    (path,) = (tmp_path / damaged / "model").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ModelError, match=f"{path.name} is damaged"):
        merged(base, adapter, tmp_path / "export")
    assert not list(tmp_path.glob("export/*"))


def test_weights_that_overflow_the_base_models_dtype_are_not_shipped(tmp_path):
    base = save_tiny_model(tmp_path / "base", dtype=torch.float16, num_hidden_layers=1)
    adapter = load(base, lora=Lora(rank=2, alpha=1e9)).disturb().save(tmp_path / "adapter")
    with pytest.raises(ModelError, match="not finite"):
        merged(base, adapter, tmp_path / "export")


@pytest.mark.parametrize(("format", "quantization"), [("merged", "q8_0"), ("gguf", "iq1_s")])
def test_a_quantization_that_cannot_apply_is_refused(format, quantization):
    with pytest.raises(ConfigError) as refusal:
        ConversionSpec(model=ModelSource(location="a/b"), format=format, quantization=quantization)
    assert refusal.value.param == "quantization"
