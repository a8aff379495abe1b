from pathlib import Path

import pytest

from megatune_cli.errors import InputError
from megatune_cli.job_file import JobFile, TrainingData
from megatune_cli.job_flags import JobFlags


@pytest.fixture
def write(tmp_path):
    (tmp_path / "data.jsonl").touch()

    def write(text):
        (tmp_path / "job.yaml").write_text(text)
        return tmp_path / "job.yaml"

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: tiny", "unknown key modle. Did you mean model?"),
        ("model: a\nseed: 1\nmodel: b", "line 3: model is given twice"),
        ("model: a\nhyperparameters: [1", "line 2"),
        ("hyperparameters: 3", "hyperparameters must be a mapping"),
        ("training_file: [a, b]", "training_file must be text"),
        ("training_file: a\ntraining_files: [b]", "not both"),
        ("training_files: a.jsonl", "training_files must be a list"),
        ("training_files: [a, 3]", "training_files[1] must be text or a mapping"),
        (
            "training_files: [{file: a, repeats: 2}]",
            "training_files[0]: unknown key repeats. Did you mean repeat?",
        ),
        ("training_files: [{repeat: 2}]", "training_files[0] names no file"),
        ("validation_split: 10%", "validation_split must be a number"),
        ("- a", "must hold `key: value` lines"),
        ("model: !!binary aGk=", "only what JSON can"),
        ("metadata: &loop {again: *loop}", "only what JSON can"),
    ],
)
def test_a_bad_job_file_is_refused_with_its_place_and_cause(write, text, message):
    with pytest.raises(InputError, match=r"job\.yaml") as refusal:
        JobFile.read(write(text))
    assert message in str(refusal.value)


def test_flags_override_the_file_and_paths_are_relative_to_it(write, tmp_path):
    path = write(
        "model: old\ntraining_file: data.jsonl\nmethod: dpo\nseed: 5\ncolumns: {prompt: q}\n"
        "hyperparameters: {beta: 0.1, n_epochs: 3, lora: {rank: 4, alpha: 8}}"
    )
    flags = JobFlags(
        files=[str(path)],
        model="new",
        seed=0,
        epochs=1,
        lora_rank=2,
        settings=["lora.dropout=1e-1"],
        columns=["chosen=a=b"],
    )
    job = flags.job()

    assert job.training_files == [TrainingData(str(tmp_path / "data.jsonl"))]
    hyperparameters = {"beta": 0.1, "n_epochs": 1, "lora": {"rank": 2, "alpha": 8, "dropout": 0.1}}
    assert job.request() == {
        "model": "new",
        "method": {"type": "dpo", "dpo": {"hyperparameters": hyperparameters}},
        "columns": {"prompt": "q", "chosen": "a=b"},
        "seed": 0,
    }


def test_the_later_fields_come_from_the_file_and_flags_take_their_place(write, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\n")
    path = write(
        "model: ./mine\ntraining_files: [data.jsonl, {file: 'hf://datasets/a/b', repeat: 0.5, columns: {prompt: q}}]\n"
        "validation_file: data.jsonl\nchat_template: chat.jinja\nnew_tokens: [<a>]\npriority: 3\n"
        "grader: {type: multi, graders: {judge: {model: ../judge}, other: {model: org/judge}}}\n"
        "integrations: [{type: wandb, wandb: {project: old}}, {type: mlflow, mlflow: {experiment: kept}}]"
    )
    job = JobFlags(files=[str(path)]).job()
    assert job.training_files[1] == TrainingData("hf://datasets/a/b", 0.5, {"prompt": "q"})
    assert (job.model, job.chat_template, job.priority) == (str(tmp_path / "mine"), "{{ messages }}\n", 3)
    assert job.grader["graders"] == {
        "judge": {"model": f"{tmp_path}/../judge"},
        "other": {"model": "org/judge"},
    }

    flags = {"validation_split": 0.1, "new_tokens": ["<b>"], "priority": 0}
    job = JobFlags(files=[str(path)], wandb="new", keep_best=True, early_stopping_patience=2, **flags).job()
    assert job.validation_file is None
    assert job.hyperparameters == {"keep_best": True, "early_stopping_patience": 2}
    assert flags.items() <= job.request().items()
    assert job.request()["integrations"] == [
        {"type": "mlflow", "mlflow": {"experiment": "kept"}},
        {"type": "wandb", "wandb": {"project": "new"}},
    ]
    assert JobFile.read(write("chat_template: '{{ messages }}'")).chat_template == "{{ messages }}"


def test_a_teacher_and_an_environment_are_found_beside_the_job_file(write, tmp_path):
    (tmp_path / "tools.py").write_bytes(b"\xef\xbb\xbfdef call(): ...\r\n")
    (tmp_path / "other.py").write_text("other")
    path = write("model: a\ntraining_file: data.jsonl\nmethod: reinforcement\nenvironment: tools.py")
    for flag, source in [(None, "def call(): ...\n"), (tmp_path / "other.py", "other")]:
        method = JobFlags(files=[str(path)], environment=flag).job().request()["method"]
        assert method["reinforcement"]["environment"] == {"source": source}

    path = write("model: a\ntraining_file: data.jsonl\nmethod: distillation\nteacher: ./large")
    assert JobFlags(files=[str(path)]).job().teacher == str(tmp_path / "large")
    assert JobFlags(files=[str(path)], teacher="org/b").job().teacher == "org/b"


def test_the_job_file_in_the_manual_is_valid(write):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    job = JobFile.read(write(manual.split("```yaml")[1].split("```")[0]))
    assert job.hyperparameters == {"learning_rate": 1e-5, "lora": {"rank": 16}}
    assert job.grader["input"] == "{{sample.output_text}}"
    for name in ("chat.jinja", "tools.py"):
        write("").with_name(name).write_text("{{ messages }}")
    job = JobFile.read(write(manual.split("```yaml")[2].split("```")[0]))
    assert job.training_files[1] == TrainingData("hf://datasets/org/chats", 0.25, {"messages": "turns"})
