import dataclasses
import gc
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from megatune_engine.data.examples import Row
from megatune_engine.errors import CapacityError, ConfigError, ModelError
from megatune_engine.methods.distillation import TopKDivergence
from megatune_engine.methods.teacher_file import RECORDS, Distributions, record_type
from megatune_engine.reports import Message, Metrics, Planned, Saved
from megatune_engine.spec import ModelSource
from megatune_engine.store.host_store import HostStore
from megatune_engine.streaming.objectives import TopK
from megatune_engine.streaming.plan import StepPlan
from megatune_engine.system.machine import Machine
from megatune_engine.system.streams import open_streams
from megatune_engine.training import sizing
from megatune_engine.training.preview import preview
from testkit.plain_pytorch import (
    CPU,
    assert_same_gradients,
    engine_for,
    plain_scores,
    random_rows,
    warnings_in,
)
from testkit.tiny_models import VOCAB_SIZE, save_tiny_model, tiny_config, tiny_model, tiny_tokenizer
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import rows_for, spec_for

ROWS = random_rows([17, 5, 9, 22, 12])
SPLITS = [
    StepPlan(),
    StepPlan(micro_batch_tokens=1, head_chunk_tokens=3),
    StepPlan(micro_batch_tokens=31, head_chunk_tokens=14),
]


def plain_logits(model, rows):
    tokens = [torch.from_numpy(row.tokens).long().to(model.device) for row in rows]
    return torch.cat(
        [model(each[None]).logits[0, :-1][row.trained[1:]] for each, row in zip(tokens, rows, strict=True)]
    )


def bucketed(logits, tokens, temperature):
    """The probabilities of `tokens`, and what they leave."""
    listed = (logits.double() / temperature).softmax(-1).gather(-1, tokens)
    return torch.cat([listed, 1 - listed.sum(-1, keepdim=True)], -1)


def plain_divergence(student, teacher, rows, top_k, temperature):
    taught = plain_logits(teacher, rows).detach()
    tokens = taught[:, :VOCAB_SIZE].topk(top_k).indices
    wanted, given = (
        bucketed(logits, tokens, temperature) for logits in (taught, plain_logits(student, rows))
    )
    return F.kl_div(given.log(), wanted, reduction="batchmean")


def objective_from(teacher, plan, top_k, temperature, sft_weight=0.0):
    with engine_for(teacher, plan) as engine:
        found = engine.predict(ROWS, shortlist=TopK(top_k, VOCAB_SIZE, temperature))
    distributions = Distributions(found.listed_tokens, found.listed_log_probs)
    return TopKDivergence(distributions, CPU, temperature=temperature, sft_weight=sft_weight)


@pytest.mark.parametrize(
    ("family", "plan", "temperature", "sft_weight"),
    [
        ("llama", SPLITS[0], 1, 0),
        ("llama", SPLITS[1], 2, 0.3),
        ("qwen2", SPLITS[2], 0.5, 0),
        ("gemma2", SPLITS[2], 2, 0.3),
    ],
)
def test_the_loss_and_its_gradients_are_plain_autograds(family, plan, temperature, sft_weight):
    student, teacher = tiny_model(family, attn_implementation="eager"), tiny_model("qwen3", hidden_size=48)
    objective = objective_from(teacher, plan, 20, temperature, sft_weight)
    divergence = plain_divergence(student, teacher, ROWS, 20, temperature)
    loss = temperature**2 * divergence - sft_weight * plain_scores(student, ROWS).mean()
    with engine_for(student, plan) as engine:
        result = engine.step(ROWS, objective, learning_rate=0)
        loss.backward()
        assert_same_gradients(engine, student)
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert objective.metrics(result.scores)["train_teacher_kl"] == pytest.approx(divergence.item(), rel=1e-4)


def test_with_every_token_listed_it_is_the_whole_divergence():
    student, teacher = tiny_model(), tiny_model("qwen3", hidden_size=48)
    given, wanted = (plain_logits(model, ROWS).log_softmax(-1) for model in (student, teacher))
    with engine_for(student) as engine:
        loss = engine.step(ROWS, objective_from(teacher, StepPlan(), VOCAB_SIZE - 1, 1), learning_rate=0).loss
    assert loss == pytest.approx(
        F.kl_div(given, wanted, reduction="batchmean", log_target=True).item(), rel=1e-4
    )


def test_a_student_that_is_all_but_certain_keeps_a_finite_loss_and_gradient():
    student, teacher = tiny_model(), tiny_model()
    student.lm_head.weight.data *= 2000
    assert (
        bucketed(plain_logits(student, ROWS), plain_logits(teacher, ROWS).topk(20).indices, 1)[:, -1] <= 0
    ).any()
    with engine_for(student) as engine:
        assert engine.step(ROWS, objective_from(teacher, StepPlan(), 20, 1), learning_rate=0).applied


@pytest.mark.cuda
@pytest.mark.quick
def test_the_compiled_head_agrees_with_plain_autograd():
    gpu, rows, reports = torch.device("cuda:0"), random_rows([300, 90, 201]), []
    student, teacher = tiny_model(), tiny_model("qwen3", hidden_size=48)
    taught = plain_logits(teacher, rows).detach()
    tokens = taught.topk(20).indices
    distributions = Distributions(tokens.int(), bucketed(taught, tokens, 2).log().float())
    objective = TopKDivergence(distributions, gpu, temperature=2, sft_weight=0.01)
    loss = 4 * plain_divergence(student, teacher, rows, 20, 2) - 0.01 * plain_scores(student, rows).mean()
    plan = StepPlan(micro_batch_tokens=512, head_chunk_tokens=256, compiled=True)
    with engine_for(
        student, plan, dtype=torch.bfloat16, streams=open_streams("cuda"), report=reports.append
    ) as engine:
        result = engine.step(rows, objective, learning_rate=0)
        loss.backward()
        assert_same_gradients(engine, student, tolerance=0.06)
        assert engine.plan.compiled, warnings_in(reports)
    assert result.loss == pytest.approx(loss.item(), rel=0.02)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family, and with the student's vocabulary padded to another size."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "big", "qwen3_moe", vocab_size=VOCAB_SIZE + 60)


@pytest.fixture
def spec_with(teacher, tiny_model_folder, tmp_path):
    def spec_with(teacher=teacher, **settings):
        spec = spec_for("distillation", tiny_model_folder, tmp_path, sft_weight=0.0, **settings)
        return dataclasses.replace(spec, teacher=ModelSource(location=str(teacher)))

    return spec_with


def held_out_rows():
    tokenizer, rows = tiny_tokenizer(), []
    for row in rows_for("distillation"):
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(prompt + tokenizer.encode(row["messages"][1]["content"] + "<|im_end|>")).numpy()
        rows.append(Row(tokens, (torch.arange(len(tokens)) >= len(prompt)).numpy()))
    return rows


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.quick])])
def test_a_job_brings_the_student_closer_by_transformers_own_measure(
    device, spec_with, teacher, tiny_model_folder, tmp_path
):
    run = run_job(spec_with(max_steps=12, learning_rate=3e-3, temperature=2.0), tmp_path, device=device)
    folders = (teacher, tiny_model_folder, run.last_checkpoint / "model")
    wanted, *students = (
        AutoModelForCausalLM.from_pretrained(folder, use_kernels=False) for folder in folders
    )
    before, after = (plain_divergence(student, wanted, held_out_rows(), 32, 2).item() for student in students)
    curve = run.curve("valid_teacher_kl")
    assert (curve[0], curve[12]) == pytest.approx((before, after), rel=1e-3 if device == "cpu" else 0.1)
    assert run.curve("valid_loss")[12] == pytest.approx(4 * curve[12])
    assert after < before / 2
    assert not run.warnings


def test_the_two_models_are_never_in_memory_together(spec_with, tmp_path, monkeypatch):
    weights, create = [], HostStore.__init__

    def spied(store, *given):
        assert not any(each() is not None for each in weights), "an earlier model is still held"
        create(store, *given)
        weights.extend(weakref.ref(arrays.weight) for arrays in store.arrays.values())

    monkeypatch.setattr(HostStore, "__init__", spied)
    gc.disable()
    try:
        assert run_job(spec_with(max_steps=1), tmp_path).finished
    finally:
        gc.enable()


def test_the_teacher_reads_only_what_the_job_will_and_a_resumed_job_needs_none_of_its_weights(
    spec_with, teacher, tmp_path
):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    spec = spec_with(copy, max_steps=2, batch_size=1, top_k=5, checkpoint_interval=1, validate=False)
    unbroken = run_job(spec, tmp_path / "unbroken")
    checkpoint, (*_, last) = unbroken.of(Saved)[0].folder, unbroken.of(Metrics)
    size = (checkpoint / "state/attachments" / RECORDS).stat().st_size
    assert size == last.trained_tokens * record_type(5).itemsize
    assert unbroken.of(Planned)[0].memory["disk"]["attachments"] == pytest.approx(size, rel=0.3)

    (copy / "model.safetensors").write_bytes(b"")
    resumed = run_job(spec, tmp_path / "resumed", resume_from=checkpoint)
    torch.testing.assert_close(resumed.weights(), unbroken.weights(), rtol=0, atol=0)

    changed = run_job(
        dataclasses.replace(spec, teacher=ModelSource(location=str(teacher))),
        tmp_path / "changed",
        resume_from=checkpoint,
    )
    assert "teacher was" in changed.warnings[0]
    assert any(message.text.startswith("First the teacher") for message in changed.of(Message))


def test_a_teacher_that_cannot_teach_is_refused_before_any_weights_load(spec_with, teacher, tmp_path):
    def refusal(kind, cause, spec):
        with pytest.raises(kind, match=cause) as raised:
            preview(spec, folder=tmp_path)
        return raised.value.param

    other = shutil.copytree(teacher, tmp_path / "other")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(other)
    differs = f"'<extra>' has no id in the student and id {VOCAB_SIZE} in the teacher. Use a teacher of"
    assert refusal(ModelError, differs, spec_with(other)) == "teacher"
    with_new_tokens = dataclasses.replace(spec_with(), new_tokens=("<new>",))
    assert refusal(ModelError, "Leave out new_tokens", with_new_tokens) == "teacher"
    assert refusal(ConfigError, "below the vocabulary's 260", spec_with(top_k=VOCAB_SIZE)) == "top_k"
    short = save_tiny_model(tmp_path / "short", max_position_embeddings=16)
    assert refusal(ConfigError, "only 16 positions", spec_with(short)) == "max_seq_len"
    with pytest.raises(ConfigError, match="needs a teacher"):
        dataclasses.replace(spec_with(), teacher=None)


def test_a_teacher_must_fit_in_host_memory_but_not_on_the_gpu(spec_with, teacher, tmp_path):
    large = shutil.copytree(teacher, tmp_path / "large")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    tiny_config(**sizes).save_pretrained(large)  # 113 GB in bf16
    machine = Machine("GPU", gpu_bytes=24 * 10**9, host_bytes=128 * 10**9, disk_bytes=10**10, cores=8)
    small, fitting = (preview(spec_with(each), folder=tmp_path, machine=machine) for each in (teacher, large))
    assert not fitting["warnings"]
    assert fitting["estimated_seconds"] > small["estimated_seconds"] + 60

    cramped = preview(
        spec_with(large), folder=tmp_path, machine=dataclasses.replace(machine, host_bytes=64 * 10**9)
    )
    assert cramped["memory"] is None
    assert "The teacher, large, does not fit" in cramped["warnings"][0]
    with pytest.raises(CapacityError, match="host memory"):
        run_job(spec_with(large), tmp_path, host_bytes=10**10)


def test_the_plan_counts_the_teacher_s_download_and_its_tokens_in_a_step(
    spec_with, teacher, tmp_path, monkeypatch
):
    monkeypatch.setattr(sizing, "download_bytes_beside", lambda files, _: 10**9 * (files.folder == teacher))
    machine = Machine("GPU", gpu_bytes=24 * 10**9, host_bytes=10**11, disk_bytes=10**10, cores=8)
    few, many = (preview(spec_with(top_k=k), folder=tmp_path, machine=machine)["memory"] for k in (2, 200))
    assert 10**9 in few["disk"].values()
    assert many["gpu"]["teacher's tokens"] > 50 * few["gpu"]["teacher's tokens"] > 0


def test_a_resumed_job_needs_disk_for_the_teacher_only_if_it_must_run_it_again(
    spec_with, teacher, tmp_path, monkeypatch
):
    spec = spec_with(max_steps=2, validate=False)
    checkpoint = run_job(spec, tmp_path / "first", stop_after=1).last_checkpoint
    # The next worker has not downloaded the teacher, and has no room for it.
    monkeypatch.setattr(sizing, "download_bytes_beside", lambda files, _: 10**18 * (files.folder == teacher))
    resumed = run_job(spec, tmp_path / "resumed", resume_from=checkpoint)
    assert resumed.finished
    assert "download" not in resumed.of(Planned)[0].memory["disk"]

    with pytest.raises(CapacityError, match="of disk"):
        run_job(spec_with(max_steps=3, validate=False), tmp_path / "changed", resume_from=checkpoint)
