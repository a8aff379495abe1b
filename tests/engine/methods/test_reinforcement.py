import contextlib
import dataclasses

import pytest

from megatune_engine.errors import ConfigError, DataError
from megatune_engine.graders.judges.base import JudgeError
from megatune_engine.models.hub import ModelFiles
from megatune_engine.reports import Planned, Progress
from megatune_engine.spec import JudgeServer, Lora
from megatune_engine.streaming.engine import Engine
from megatune_engine.streaming.weight_feed import WeightFeed
from megatune_engine.system.streams import Streams
from megatune_engine.training import train
from testkit.judge_server import KEY, run_judge_server
from testkit.plain_pytorch import CPU, store_for
from testkit.tiny_models import save_tiny_model, tiny_model
from tests.engine.graders.judges.configs import SCORE
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import (
    LIKENESS,
    rows_for,
    run_method,
    samples_of,
    spec_for,
)

LETTERS = {
    "type": "python",
    "source": "def grade(sample, item): return sum('a' <= c <= 'z' for c in sample['output_text']) / 6",
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_raises_a_checkable_reward(device, tiny_model_folder, tmp_path):
    settings = {
        "max_steps": 12,
        "group_size": 16,
        "learning_rate": 1e-2,
        "eval_samples": 48,
        "temperature": 0.9,
    }
    rows = rows_for("reinforcement") * 8
    job = run_method(
        "reinforcement", tiny_model_folder, tmp_path, device, grader=LETTERS, rows=rows, **settings
    )
    reward, kl = job.curve("valid_reward_mean"), job.curve("train_kl")
    assert reward[0] < 0.22 < 0.38 < reward[12]
    assert kl[1] < 1e-4 < 0.1 < kl[12]
    assert max(job.curve("train_logprob_gap").values()) < (1e-4 if device == "cpu" else 0.05)
    for sample in samples_of(job)[12]:
        assert sample.reward == sum("a" <= letter <= "z" for letter in sample.reply) / 6


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen2", None), ("gemma2", Lora(rank=2)), ("qwen3_moe", None), ("gpt_oss", None)]
)
def test_the_sampler_keeps_up_with_the_trainer(family, lora, tmp_path):
    model = save_tiny_model(tmp_path / "model", family, output_router_logits=family == "qwen3_moe")
    job = run_method(
        "reinforcement", model, tmp_path, lora=lora, learning_rate=0.02, validate=False, max_steps=2
    )
    assert max(job.curve("train_logprob_gap").values()) < 1e-5
    assert job.curve("train_kl")[1] == 0
    assert job.curve("train_kl")[2] > 1e-4
    assert [len(samples) for samples in samples_of(job).values()] == [8, 8]


def test_stale_weights_in_the_sampler_are_seen(monkeypatch, tiny_model_folder, tmp_path):
    stale = WeightFeed(store_for(tiny_model())[1], Streams(CPU))
    monkeypatch.setattr(Engine, "lend_weights", lambda self, overlapped: contextlib.nullcontext(stale))
    job = run_method("reinforcement", tiny_model_folder, tmp_path, learning_rate=0.05, validate=False)
    assert job.curve("train_logprob_gap")[1] < 1e-5
    assert any("log-probabilities differ" in warning for warning in job.warnings)


def test_a_grader_that_tells_no_replies_apart_gets_one_warning_with_its_error(tiny_model_folder, tmp_path):
    grader = LIKENESS | {"input": "{{sample.output_json.answer}}"}
    job = run_method("reinforcement", tiny_model_folder, tmp_path, grader=grader, beta=0, validate=False)
    failed, hopeless = job.warnings
    assert "failed on 8 of 8 replies. The first: The reply is not JSON" in failed
    assert "Nothing can be learned" in hopeless
    assert job.curve("train_no_spread_share") == job.curve("train_grader_error_share") == {1: 1, 2: 1, 3: 1}
    assert set(job.curve("grad_norm").values()) == {0}
    assert not job.curve("train_kl")
    assert "reference weights" not in job.of(Planned)[0].memory["host"]


def test_prompt_and_reply_together_stay_within_max_seq_len(tiny_model_folder, tmp_path):
    rows = rows_for("reinforcement")[:1]  # a prompt of 22 tokens
    job = run_method("reinforcement", tiny_model_folder, tmp_path, rows=rows, max_seq_len=24, max_steps=1)
    assert job.curve("train_reply_tokens") == {1: 2}
    assert job.curve("train_cut_off_share") == {1: 1}
    host = job.of(Planned)[0].memory["host"]
    assert host["reference weights"] == host["weights"]


def test_a_field_that_one_row_lacks_fails_before_any_weights_load(tiny_model_folder, tmp_path):
    rows, reports = rows_for("reinforcement"), []
    rows[4]["goal"] = {"txet": "a"}
    with pytest.raises(DataError, match=r"rows\.jsonl, example 5,.*no item\.goal\.text"):
        train(
            spec_for("reinforcement", tiny_model_folder, tmp_path, rows=rows),
            folder=tmp_path,
            report=reports.append,
        )
    assert "loading" not in {report.phase for report in reports if isinstance(report, Progress)}


def test_a_python_grader_that_cannot_load_fails_before_any_weights_are_fetched(
    tiny_model_folder, tmp_path, monkeypatch
):
    monkeypatch.delattr(ModelFiles, "fetch_weights")
    grader = LETTERS | {"source": "import no_such_library\n" + LETTERS["source"]}
    with pytest.raises(ConfigError, match="no_such_library"):
        run_method("reinforcement", tiny_model_folder, tmp_path, grader=grader)


@pytest.mark.parametrize(
    "grader",
    [SCORE, {"type": "multi", "graders": {"a": LIKENESS, "b": SCORE}, "calculate_output": "a + b"}],
    ids=["alone", "in a multi"],
)
def test_a_remote_judge_is_tested_once_before_any_weights_are_fetched(
    grader, tiny_model_folder, tmp_path, monkeypatch
):
    spec = spec_for("reinforcement", tiny_model_folder, tmp_path, grader=grader, max_steps=1, validate=False)
    with run_judge_server() as judge:
        spec = dataclasses.replace(spec, judges={"judge": JudgeServer(**judge.setting())})
        monkeypatch.setenv("JUDGE_KEY", KEY)
        assert run_job(spec, tmp_path / "right key").finished
        assert sum("test of the connection" in str(request) for request in judge.requests) == 1

        monkeypatch.setenv("JUDGE_KEY", "a-wrong-key")
        monkeypatch.delattr(ModelFiles, "fetch_weights")
        with pytest.raises(JudgeError, match="answered 401"):
            run_job(spec, tmp_path / "wrong key")
