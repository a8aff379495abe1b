import dataclasses
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.errors import CapacityError, DataError, ModelError
from megatune_engine.evaluation import run
from megatune_engine.evaluation.run import evaluate, precheck
from megatune_engine.evaluation.spec import EvaluationSpec, Questions
from megatune_engine.generation import loaded_model
from megatune_engine.graders import GradingContext
from megatune_engine.graders.models import model_bytes
from megatune_engine.reports import Progress, Saved
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.training.prepare import prepare_job
from testkit.plain_pytorch import plain_scores
from testkit.tiny_models import save_tiny_model, tiny_tokenizer
from tests.engine.graders.judges.configs import SCORE, graded
from tests.engine.jobs import Run, run_job, sums, supervised_spec, write_jsonl
from tests.engine.models.local_hub import running_hub


def spec_of(folder, models, rows, grader=None, **settings):
    sources = {
        name: each if isinstance(each, ModelSource) else ModelSource(location=str(each))
        for name, each in models.items()
    }
    questions = Questions(file=write_jsonl(folder / "rows.jsonl", rows), grader=grader)
    return EvaluationSpec(models=sources, questions=questions, **{"max_new_tokens": 6} | settings)


def run_evaluation(spec, folder, device="cpu", **options):
    result = Run()
    result.finished = evaluate(spec, folder=folder, report=result.reports.append, device=device, **options)
    if result.finished:
        files = result.last_checkpoint / "model"
        result.rows = [json.loads(line) for line in (files / "results.jsonl").read_bytes().splitlines()]
        result.summary = json.loads((files / "summary.json").read_text())
    return result


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_next", "gpt_oss"])
def test_losses_and_replies_are_those_of_transformers_row_by_row(tmp_path, family, monkeypatch):
    monkeypatch.setattr(loaded_model, "_TARGETS_A_PIECE", 3)
    folder, tokenizer = save_tiny_model(tmp_path / "model", family), tiny_tokenizer()
    result = run_evaluation(spec_of(tmp_path, {"m": folder}, sums(10)), tmp_path)

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    job = prepare_job(supervised_spec(folder, tmp_path), torch.float32, tmp_path, lambda report: None)
    rows, stops = [example.rows[0] for example in job.training], job.renderer.generation_stop_ids
    assert result.summary[0]["loss"] == pytest.approx(-plain_scores(model, rows).mean().item(), rel=1e-5)
    for found, row in zip(result.rows, rows, strict=True):
        assert found["replies"][0]["loss"] == pytest.approx(
            -plain_scores(model, [row]).mean().item(), rel=1e-5
        )
    for found in result.rows[::4]:
        prompt = torch.tensor([job.renderer.prompt(found["messages"])])
        written = model.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=list(stops))
        tokens = [token for token in written[0, prompt.shape[1] :].tolist() if token not in stops]
        assert found["replies"][0]["text"].strip() == tokenizer.decode(tokens).strip()


@pytest.fixture(scope="module")
def models(tiny_model_folder, tmp_path_factory):
    """The base, and a model that has learned most of `sums(10)`."""
    folder = tmp_path_factory.mktemp("tuned")
    spec = supervised_spec(tiny_model_folder, folder, max_steps=30, batch_size=10, learning_rate=1e-2)
    return {"base": tiny_model_folder, "tuned": run_job(spec, folder).last_checkpoint / "model"}


def test_a_reply_earns_1_where_it_equals_the_rows_own(models, tmp_path):
    result = run_evaluation(spec_of(tmp_path, models, sums(14)), tmp_path)
    base, tuned = result.summary
    right = [row["replies"][1]["text"] == row["reference"]["content"] for row in result.rows]
    assert 0 < sum(right) < 14
    assert [row["replies"][1]["score"] for row in result.rows] == right
    assert (base["model"], base["rows"], base["score"], base["score_low"]) == ("base", 14, 0, 0)
    assert tuned["score_low"] < tuned["score"] == sum(right) / 14 < tuned["score_high"]
    assert tuned["loss"] < base["loss"]
    assert any("the reply of base was cut at max_new_tokens (6)" in warning for warning in result.warnings)


@pytest.mark.cuda
@pytest.mark.quick
def test_a_gpu_gives_the_cpus_results_within_bf16_error(models, tmp_path):
    spec = spec_of(tmp_path, models, sums(10))
    on_cpu, on_gpu = (run_evaluation(spec, tmp_path / device, device).summary for device in ("cpu", "cuda"))
    assert on_cpu[1]["score"] > 0
    for expected, found in zip(on_cpu, on_gpu, strict=True):
        assert found["loss"] == pytest.approx(expected["loss"], abs=0.02)
        assert found["score"] == pytest.approx(expected["score"], abs=0.11)


def test_an_adapters_loss_is_its_jobs_last_validation_loss(tiny_model_folder, tmp_path):
    job = run_job(
        supervised_spec(tiny_model_folder, tmp_path, learning_rate=1e-2, lora=Lora(rank=2)), tmp_path
    )
    source = ModelSource(location=str(tiny_model_folder), adapter=job.last_checkpoint / "model")
    result = run_evaluation(
        spec_of(tmp_path, {"adapter": source}, sums(3, start=10)), tmp_path / "evaluation"
    )
    first, *_, last = job.curve("valid_loss").values()
    assert result.summary[0]["loss"] == pytest.approx(last, rel=1e-5)
    assert last != pytest.approx(first, rel=1e-3)


def test_a_stopped_evaluation_goes_on_to_the_same_results(models, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "ROUND", 3)
    spec = spec_of(tmp_path, models, sums(5), temperature=1.0, seed=3)
    unbroken, steps, resume_from = run_evaluation(spec, tmp_path / "whole"), [], None
    while not (
        part := run_evaluation(spec, tmp_path, resume_from=resume_from, should_stop=lambda: True)
    ).finished:
        steps += [saved.step for saved in part.of(Saved)]
        resume_from = part.last_checkpoint
    assert steps == [3, 5, 8]
    assert (part.rows, part.summary) == (unbroken.rows, unbroken.summary)
    assert run_evaluation(dataclasses.replace(spec, seed=4), tmp_path / "other").rows != unbroken.rows


def test_a_resumed_evaluation_keeps_its_commit_of_a_hub_model(models, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "ROUND", 2)
    spec = spec_of(tmp_path, {"m": "org/model"}, sums(4), max_new_tokens=1)
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.push(models["base"])
        unbroken = run_evaluation(spec, tmp_path / "whole")
        stopped = run_evaluation(spec, tmp_path, should_stop=lambda: True)
        hub.push(models["tuned"])
        assert run_evaluation(spec, tmp_path, resume_from=stopped.last_checkpoint).rows == unbroken.rows
        assert run_evaluation(spec, tmp_path / "new").rows != unbroken.rows


def test_a_reply_that_cannot_be_graded_earns_the_lowest_score_of_all(models, tmp_path):
    source = "def grade(sample, item):\n    return -6 / item['divisor']"
    rows = [{"prompt": "a", "divisor": divisor} for divisor in (2, 0, -6)]
    grader = {"type": "python", "name": "g", "source": source}
    result = run_evaluation(
        spec_of(tmp_path, {"base": models["base"]}, rows, grader, allow_python_graders=True), tmp_path
    )
    replies = [row["replies"][0] for row in result.rows]
    assert [(reply["score"], "error" in reply) for reply in replies] == [(-3, False), (-3, True), (1, False)]
    assert result.summary[0]["loss"] is None
    assert any("On 1 of 3 rows, base could not be graded" in warning for warning in result.warnings)


def test_a_local_judge_scores_the_replies_and_needs_room_beside_each_model(models, tmp_path):
    judges = {"judge": ModelSource(location=str(models["tuned"]))}
    spec = spec_of(tmp_path, {"base": models["base"]}, sums(3), SCORE, grader_models=judges)
    result = run_evaluation(spec, tmp_path)
    replies = [row["replies"][0] for row in result.rows]
    grades = graded(SCORE, [reply["text"] for reply in replies], GradingContext(judges, "cpu"))
    assert [reply["score"] for reply in replies] == [grade.reward for grade in grades]
    assert "generating" not in {report.phase for report in result.of(Progress)}

    with pytest.raises(CapacityError, match="of the grader's models"):
        evaluate(spec, folder=tmp_path, host_bytes=model_bytes(judges["judge"], torch.float32) + 1)
    classifying = Questions(file=spec.questions.file, grader={"type": "reward_model", "model": "judge"})
    with pytest.raises(ModelError, match="neither a reward model nor"):
        precheck(dataclasses.replace(spec, questions=classifying))


def test_the_check_of_the_models_reads_only_the_first_rows(models, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_PRECHECKED_ROWS", 2)
    checked = []
    monkeypatch.setattr(run.Candidate, "check", lambda self, cases: checked.append(len(cases)))
    precheck(spec_of(tmp_path, {"base": models["base"]}, [*sums(2), {"messages": 7}]))
    assert checked == [2]


def test_plain_text_has_a_loss_alone_and_a_prompt_with_no_room_scores_0(models, tmp_path):
    base = {"base": models["base"]}
    (text,) = run_evaluation(spec_of(tmp_path, base, [{"text": "One, two."}]), tmp_path / "text").summary
    assert text["loss"] > 0
    assert text["score"] is text["score_low"] is None
    (row,) = run_evaluation(
        spec_of(tmp_path, base, [{"prompt": "a" * 5000, "completion": "b"}]), tmp_path
    ).rows
    assert (row["replies"][0]["score"], row["replies"][0]["text"]) == (0, None)
    assert "fills the model's context" in row["replies"][0]["error"]


def test_the_last_models_faults_are_found_before_the_first_is_loaded(models, tmp_path):
    strict = save_tiny_model(tmp_path / "strict")
    template = strict / "chat_template.jinja"
    refusal = "{% if '3+3' in messages[0].content %}{{ raise_exception('No threes') }}{% endif %}"
    template.write_text(refusal + template.read_text())
    spec, reports = spec_of(tmp_path, {"base": models["base"], "strict": strict}, sums(5)), []
    for check in (precheck, lambda spec: evaluate(spec, folder=tmp_path, report=reports.append)):
        with pytest.raises(DataError, match=r"rows\.jsonl with strict, line 4: .*No threes") as error:
            check(spec)
        assert error.value.param == "file"
    assert {report.phase for report in reports} == {"tokenizing"}
    with pytest.raises(CapacityError, match=r"base needs .* of host memory"):
        evaluate(spec_of(tmp_path, models, sums(1)), folder=tmp_path, host_bytes=1000)
