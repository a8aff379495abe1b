"""Several files, repeats and held-out rows."""

import dataclasses
import itertools
from collections import Counter

import psutil
import pytest
import torch

from megatune_core.jobs.checks.data_checks import check_layouts
from megatune_engine.catalog import METHODS
from megatune_engine.data.tokenizing import parallel
from megatune_engine.errors import CheckpointError, ConfigError, DataError, EngineError
from megatune_engine.spec import TrainingFile
from megatune_engine.training.precheck import precheck
from megatune_engine.training.prepare import prepare_job
from megatune_engine.training.preview import preview
from tests.engine.data.files import saved_as
from tests.engine.jobs import run_job, sums, write_jsonl
from tests.engine.methods.jobs import rows_for, spec_for

BAD = [{"title": "No prompt."}]


@pytest.fixture
def spec_of(tiny_model_folder, tmp_path):
    """Each file is its rows, or its rows and its repeat."""
    numbers = itertools.count()

    def entry(rows, repeat=1):
        return TrainingFile(write_jsonl(tmp_path / f"{next(numbers)}.jsonl", rows), repeat)

    def make(*files, method="supervised", **fields):
        entries = tuple(entry(*file) if isinstance(file, tuple) else entry(file) for file in files)
        spec = spec_for(method, tiny_model_folder, tmp_path, validate=False, max_seq_len=200)
        return dataclasses.replace(spec, training_file=None, training_files=entries, **fields)

    return make


@pytest.fixture
def prepared(tmp_path):
    return lambda spec, **options: prepare_job(spec, torch.float32, tmp_path, lambda _: None, **options)


def texts(job, dataset):
    return [job.renderer.tokenizer.decode(example.rows[0].tokens.tolist()) for example in dataset]


@pytest.mark.parametrize("method", METHODS)
def test_two_files_train_as_their_concatenation_also_across_a_resume(spec_of, tmp_path, method):
    rows = rows_for(method)
    two = spec_of(rows[:2], rows[2:], method=method, validation_split=0.3)
    one = dataclasses.replace(two, training_files=(), training_file=write_jsonl(tmp_path / "all.jsonl", rows))
    whole, first = run_job(one, tmp_path / "one"), run_job(two, tmp_path / "first", stop_after=1)
    resumed = run_job(two, tmp_path / "second", resume_from=first.last_checkpoint)
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
    curve = "valid_reward_mean" if METHODS[method].takes_grader else "valid_loss"
    assert resumed.curve(curve)[3] == whole.curve(curve)[3]
    assert not [warning for warning in resumed.warnings if "changed" in warning]


def test_files_may_differ_in_format_and_columns(spec_of, prepared, tmp_path):
    spec = spec_of(sums(2), columns={"messages": "messages"})
    table = saved_as(tmp_path, "csv", [{"text": "2+2?", "sum": "4!!"}])
    entries = (*spec.training_files, TrainingFile(table, 2, {"prompt": "text", "completion": "sum"}))
    mixed = dataclasses.replace(spec, training_files=entries)
    job, plain = prepared(mixed), prepared(spec_of(sums(3) + sums(1, start=2)))
    assert texts(job, job.training) == texts(plain, plain.training)
    assert dataclasses.replace(job.training.summary, sha256="") == dataclasses.replace(
        plain.training.summary, sha256=""
    )
    prompts = [sample["segments"][0]["text"] for sample in preview(mixed, folder=tmp_path)["samples"]]
    assert [prompt.split("\n")[1][:4] for prompt in prompts] == ["0+0?", "2+2?", "1+1?"]


def test_rows_are_held_out_before_any_is_repeated(spec_of, prepared):
    job = prepared(spec_of((sums(40), 2.5), (sums(40, start=30), 0.25), validation_split=0.2))
    training, validation = Counter(texts(job, job.training)), texts(job, job.validation)
    assert len(validation) == 16
    assert not training.keys() & set(validation)
    first, second = (len(list(examples)) for _, examples in job.validation.by_file())
    assert min(first, second) > 0
    assert training.total() == round(2.5 * (40 - first)) + round(0.25 * (40 - second))
    assert {training[text] for text in list(training)[:15]} == {2, 3}


def test_the_seed_chooses_a_fraction(spec_of, prepared):
    jobs = [prepared(spec_of((sums(20), 0.25), (sums(9), 1e-9), seed=seed)) for seed in (1, 1, 2)]
    first, again, other = (texts(job, job.training) for job in jobs)
    assert first == again != other
    assert len(first) == 6


def test_a_thousand_shards_share_one_pool_and_one_warning(spec_of, prepared, monkeypatch):
    rows = [row | {"id": 1} for row in sums(1024)]
    rows[5]["messages"][0]["content"] = rows[9]["messages"][0]["content"] = "long " * 99
    spec, pools = spec_of(*([row] for row in rows), validation_split=0.1), []
    start_pool = parallel.map_in_processes
    monkeypatch.setattr(parallel, "map_in_processes", lambda *a, **k: pools.append(1) or start_pool(*a, **k))
    monkeypatch.setattr(parallel, "_LARGE_BYTES", 10_000)
    alone, before = prepared(spec_of(rows, validation_split=0.1)), psutil.Process().num_fds()
    job = prepared(spec, cores=2)
    assert len(pools) == 1
    assert psutil.Process().num_fds() <= before + 1
    assert texts(job, job.validation) == texts(alone, alone.validation)
    assert job.warnings == [
        "0.jsonl and 1,023 more files: training does not use the field 'id'.",
        "5.jsonl and 9.jsonl: every row was dropped.",
        "5.jsonl and 9.jsonl: dropped, because the prompt leaves no room for a reply within max_seq_len (200 "
        "tokens): 2 rows, at 5.jsonl line 1, 9.jsonl line 1.",
    ]


def test_warnings_that_differ_from_file_to_file_are_cut_short(spec_of, prepared):
    job = prepared(spec_of(*([sums(1)[0] | {f"field_{number}": "a"}] for number in range(30))))
    assert len(job.warnings) == 13
    assert job.warnings[-1].startswith("18 more warnings about files")


def test_a_sample_counts_as_the_whole_job_does(spec_of, prepared, monkeypatch):
    monkeypatch.setattr(parallel, "_LARGE_BYTES", 1)
    spec = spec_of((sums(1) * 600 + sums(200), 2), (sums(100, start=200), 2), validation_split=0.1)
    whole, sample = prepared(spec), prepared(spec, sampled=True)
    assert 0 < len(sample.training) < len(whole.training) == 1620
    assert len(sample.training) + sample.training.summary.passed_over == 1620


def test_an_error_names_its_file(spec_of, tmp_path):
    with pytest.raises(DataError, match=r"^1\.jsonl, line 3: the row has the field 'title'") as refusal:
        precheck(spec_of(sums(2), sums(2) + BAD, BAD), tmp_path)
    assert refusal.value.param == "training_files[1]"

    spec = spec_of(sums(2))
    entry = dataclasses.replace(spec.training_files[0], columns={"promt": "a"})
    checks = (
        lambda: precheck(dataclasses.replace(spec, training_files=(entry,)), tmp_path),
        lambda: check_layouts({"training_files[0]": (entry.file, entry.columns)}, "supervised", None),
    )
    for check in checks:
        with pytest.raises(EngineError, match=r"^3\.jsonl: columns has the unknown key") as refusal:
            check()
        assert refusal.value.param == "training_files[0]"


def test_a_row_without_what_the_grader_reads_names_its_file(spec_of, tmp_path):
    spec = spec_of((rows_for("reinforcement"), 3), [{"prompt": "a"}], method="reinforcement")
    with pytest.raises(DataError, match=r"^1\.jsonl, example 1, lacks a field") as refusal:
        precheck(spec, tmp_path)
    assert refusal.value.param == "training_files[1]"


@pytest.mark.parametrize("repeat", [0, 1e12, float("nan"), 1000])
def test_an_absurd_repeat_is_refused(spec_of, tmp_path, monkeypatch, repeat):
    monkeypatch.setattr("megatune_engine.data.mixture.MAX_REPEATED_EXAMPLES", 2000)
    with pytest.raises(ConfigError) as refusal:
        precheck(spec_of(sums(3), (sums(3), repeat)), tmp_path)
    assert refusal.value.param == "training_files[1].repeat"


def test_no_option_may_change_on_resuming(spec_of, tmp_path):
    spec = spec_of(sums(4), (sums(4, start=4), 2), validation_split=0.25)
    checkpoint = run_job(spec, tmp_path / "first", stop_after=1).last_checkpoint
    first, second = spec.training_files
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    changes = {
        "validation_split": {"validation_split": None},
        "training_files[1].repeat": {"training_files": (first, TrainingFile(second.file))},
        "training_files[0].columns": {
            "training_files": (TrainingFile(first.file, 1, {"system": "a"}), second)
        },
        "chat_template": {"chat_template": template},
        "new_tokens": {"new_tokens": ("<a>",)},
        None: {"training_files": (second, first)},
    }
    for param, change in changes.items():
        with pytest.raises(CheckpointError, match="cannot be resumed") as refusal:
            run_job(dataclasses.replace(spec, **change), tmp_path / "second", resume_from=checkpoint)
        assert refusal.value.param == param
