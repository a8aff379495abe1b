"""Helper processes give what one core gives, and never outlive the work."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from megatune_engine.data.rendering import Renderer
from megatune_engine.data.tokenizing import entry_batches, parallel
from megatune_engine.data.tokenizing.exact_pickle import pickle_exactly
from megatune_engine.errors import DataError, TrainingError
from megatune_engine.reports import Message
from megatune_engine.spec import DataFile, JobSpec, ModelSource
from megatune_engine.system.process_pool import map_in_processes
from megatune_engine.training import train
from testkit.tokenized_files import prepare
from testkit.tokenizer_layouts import save_with_layout
from tests.engine.data.files import jsonl, write
from tests.engine.data.toy_tokenizers import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('No.') if m.content == 'refused' }}"
    "{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> #}"
)
GOOD, REFUSED = (jsonl([{"prompt": prompt, "completion": "b"}]) for prompt in ("a", "refused"))


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(parallel, "_LARGE_BYTES", 1)
    monkeypatch.setattr(entry_batches, "_BATCH_BYTES", 2048)


def helpers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.NoSuchProcess):
            if "process_pool_child" in " ".join(child.cmdline()):
                found.append(child)
    return found


def run(folder, text, cores, method="supervised", tokenizer=None, report=lambda _: None):
    dataset = prepare(
        write(folder, "train.jsonl", text),
        method=method,
        columns={},
        renderer=Renderer(tokenizer or byte_tokenizer(TEMPLATE)),
        max_seq_len=32,
        folder=folder,
        report=report,
        cores=cores,
    )
    examples = [
        ([(row.tokens.tolist(), row.trained.tolist()) for row in example.rows], example.item)
        for example in dataset
    ]
    return examples, dataset.summary


def test_helpers_give_the_rows_counts_warnings_and_progress_of_one_core(tmp_path):
    rows = [
        {"prompt": "<|end|>" * (n % 7 == 0) + "p" * (n % 37), "chosen": f"{n} é", "rejected": "no", "hint": n}
        for n in range(300)
    ]
    alone, together, mapped_files = [], [], {}

    def report(progress):
        together.append(progress)
        if len(together) == 70:
            mapped_files.update({each.pid: str(each.memory_maps()) for each in helpers()})

    examples, summary = run(tmp_path, jsonl(rows), 1, "dpo", report=alone.append)
    assert run(tmp_path, jsonl(rows), 2, "dpo", report=report) == (examples, summary)
    assert min(summary.examples, summary.truncated, summary.dropped) > 0
    assert len(summary.warnings) >= 5
    assert together == alone
    assert ["libtorch" in files for files in mapped_files.values()] == [False, False]
    assert not helpers()


def test_faults_come_in_file_order_though_reading_runs_ahead(tmp_path):
    text = GOOD * 4 + (REFUSED + "{\n" + GOOD * 3) * 12
    messages = []
    for cores in (1, 2):
        with pytest.raises(DataError) as raised:
            run(tmp_path, text, cores)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]
    refused, unreadable, closing = messages[0].splitlines()
    assert refused.startswith("train.jsonl, line 5, line 10, line 15, line 20, line 25: this model's chat")
    assert unreadable.startswith("train.jsonl, line 6, line 11, line 16, line 21, line 26: not valid JSON")
    assert closing == "Checking stopped after 10 errors."
    assert not helpers()


def test_a_fault_that_ends_the_reading_follows_those_of_earlier_rows(tmp_path):
    with pytest.raises(DataError, match=r"^train.jsonl, line 2 \(row 1\): this model's .*\n.*never closed"):
        run(tmp_path, f"[\n{REFUSED},{GOOD}", 1)


def test_a_small_file_starts_no_helper(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "_LARGE_BYTES", 10**6)
    seen = []
    run(tmp_path, GOOD * 10, 2, report=lambda _: seen.append(helpers()))
    assert seen == [[]] * 5


def test_a_job_tokenizes_on_its_cores_and_an_interruption_ends_the_helpers(tmp_path, monkeypatch):
    monkeypatch.setattr("megatune_engine.system.machine.usable_cores", lambda: 2)
    model = save_with_layout(tmp_path / "model", "sentencepiece")
    (data := tmp_path / "train.jsonl").write_text(GOOD * 100)
    spec = JobSpec(model=ModelSource(location=str(model)), training_file=DataFile(data, data.name))

    def interrupt(_):
        if len(helpers()) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(spec, folder=tmp_path / "job", device="cpu", report=interrupt)
    assert not helpers()


def test_a_tokenizer_that_cannot_be_copied_stays_in_the_process(tmp_path):
    class PythonStep:
        def pre_tokenize(self, text):
            text.normalize(lambda piece: piece.uppercase())

    tokenizer, reports = byte_tokenizer(TEMPLATE), []
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(PythonStep())
    expected = run(tmp_path, GOOD * 10, 1, tokenizer=tokenizer)
    assert run(tmp_path, GOOD * 10, 2, tokenizer=tokenizer, report=reports.append) == expected
    (message,) = (report for report in reports if isinstance(report, Message))
    assert "cannot be copied" in message.text


def test_the_copy_of_a_unigram_tokenizer_has_its_scores_to_the_last_bit():
    original = Tokenizer(models.Unigram([("a", -2.0122928619384766)], 0, False))  # a score of T5's
    assert pickle.loads(pickle.dumps(original)).to_str() != original.to_str()
    assert pickle.loads(pickle_exactly(original)).to_str() == original.to_str()


@pytest.mark.parametrize(
    ("function", "task", "error", "message"),
    [
        (signal.raise_signal, signal.SIGKILL, TrainingError, "for testing was killed by signal 9.*memory"),
        (os._exit, 3, TrainingError, "for testing exited with status 3"),
        (int, "x", ValueError, "invalid literal"),
    ],
)
def test_a_helper_that_fails_gives_an_error(function, task, error, message):
    options = {"size_of": lambda _: 1, "activity": "testing"}
    with pytest.raises(error, match=message):
        list(map_in_processes(pickle.dumps(function), [task] * 9, processes=2, **options))
    assert not helpers()


def test_busy_helpers_end_with_a_killed_script_that_has_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import pickle, time\n"
        "from megatune_engine.system.process_pool import map_in_processes\n"
        "options = dict(processes=2, size_of=int, activity='testing')\n"
        "for task, _ in map_in_processes(pickle.dumps(time.sleep), [0, 60, 60], **options):\n"
        "    print(task, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        first_line, started = parent.stdout.readline(), helpers(parent.pid)
        parent.kill()
        killed_at = time.monotonic()
        assert parent.stdout.read() == ""  # the helpers share this pipe, so it ends when they have
    assert time.monotonic() - killed_at < 30
    assert (first_line, len(started)) == ("0\n", 2)
