"""The unmodified SDK. It turns a missing field into None, so each raw reply is validated against its type too."""

import csv
import hashlib
import io

import openai
import pytest

from testkit.client import chat_rows, jsonl

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # of the hosted service

GRADER = {
    "type": "string_check",
    "name": "same",
    "input": "{{sample.output_text}}",
    "reference": "{{item.answer}}",
    "operation": "eq",
}


@pytest.fixture
def sdk(client_on_each):
    return client_on_each.openai().copy(_extra_kwargs={"_strict_response_validation": True})


def upload(sdk, rows=None):
    return sdk.files.create(file=("train.jsonl", jsonl(rows or chat_rows())), purpose="fine-tune")


def test_a_fine_tune_from_upload_to_results(sdk, client_on_each):
    file = sdk.files.wait_for_processing(upload(sdk).id)
    assert (file.status, file.bytes) == ("processed", len(jsonl(chat_rows())))
    job = sdk.fine_tuning.jobs.create(
        model="toy",
        training_file=file.id,
        validation_file=file.id,
        suffix="my bot",
        method={
            "type": "supervised",
            "supervised": {"hyperparameters": {"batch_size": "auto", "checkpoint_interval": 2}},
        },
    )
    assert job.hyperparameters.batch_size == "auto"
    client_on_each.wait_for(job.id, "succeeded")

    job = sdk.fine_tuning.jobs.retrieve(job.id)
    assert job.method.supervised.hyperparameters.batch_size == job.hyperparameters.batch_size == 4
    assert job.fine_tuned_model.startswith(f"ft:toy:{client_on_each.project}:my-bot:")
    assert job.trained_tokens == 50
    events = list(sdk.fine_tuning.jobs.list_events(job.id, limit=3))
    assert "succeeded" in events[0].message
    assert "Created" in events[-1].message
    assert [event.data["step"] for event in events if event.type == "metrics"][-3:] == [2, 1, 0]
    checkpoints = list(sdk.fine_tuning.jobs.checkpoints.list(job.id, limit=1))
    assert [checkpoint.step_number for checkpoint in checkpoints] == [5, 4, 2]
    assert sdk.files.retrieve(job.result_files[0]).purpose == "fine-tune-results"
    results = list(csv.DictReader(io.StringIO(sdk.files.content(job.result_files[0]).text)))
    assert [row["step"] for row in results] == ["0", "1", "2", "3", "4", "5"]

    assert [model.id for model in sdk.models.list()] == ["toy", job.fine_tuned_model]
    assert sdk.models.retrieve(job.fine_tuned_model).checkpoint_id == checkpoints[0].id
    assert sdk.models.delete(job.fine_tuned_model).deleted
    assert sdk.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        sdk.files.retrieve(file.id)


def test_lists_page_and_filter(sdk):
    files = [upload(sdk, chat_rows(toy={"hold_at": 1})).id for _ in range(3)]
    assert [file.id for file in sdk.files.list(limit=2, order="asc")] == files
    assert [file.id for file in sdk.files.list(limit=2)] == files[::-1]
    assert list(sdk.files.list(purpose="fine-tune-results")) == []

    labels = [{'é"': "a"}, None, {'é"': "A"}, {'é"': "a", "other": "b"}]
    jobs = [
        sdk.fine_tuning.jobs.create(model="toy", training_file=files[0], metadata=each).id for each in labels
    ]
    assert [job.id for job in sdk.fine_tuning.jobs.list(limit=3)] == jobs[::-1]
    assert [job.id for job in sdk.fine_tuning.jobs.list(limit=1, metadata={'é"': "a"})] == [jobs[3], jobs[0]]
    assert sdk.fine_tuning.jobs.cancel(jobs[3]).status == "cancelled"


def test_dpo_and_reinforcement_jobs_show_their_methods(sdk):
    pairs = upload(sdk, [{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])
    dpo = {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.2}}}
    assert (
        sdk.fine_tuning.jobs.create(
            model="toy", training_file=pairs.id, method=dpo
        ).method.dpo.hyperparameters.beta
        == 0.2
    )

    tasks = upload(sdk, [{"messages": [{"role": "user", "content": "1+1?"}], "answer": "2"}])
    settings = {
        "grader": GRADER,
        "hyperparameters": {"compute_multiplier": "auto", "reasoning_effort": "default"},
    }
    method = {"type": "reinforcement", "reinforcement": settings}
    job = sdk.fine_tuning.jobs.create(model="toy", training_file=tasks.id, method=method)
    assert job.method.reinforcement.grader.reference == "{{item.answer}}"


def test_a_file_in_parts(sdk):
    content = jsonl(chat_rows(50))
    whole = sdk.uploads.upload_file_chunked(
        file=content,
        filename="train.jsonl",
        bytes=len(content),
        mime_type="text/jsonl",
        purpose="fine-tune",
        part_size=1000,
        md5=hashlib.md5(content).hexdigest(),
    )
    assert (whole.status, whole.file.status) == ("completed", "processed")
    assert sdk.files.content(whole.file.id).content == content

    other = sdk.uploads.create(bytes=1, filename="a", mime_type="text/plain", purpose="fine-tune")
    assert sdk.uploads.cancel(other.id).status == "cancelled"


def test_graders_are_validated_and_tried(sdk):
    graders = sdk.fine_tuning.alpha.graders
    assert graders.validate(grader=GRADER).grader.name == "same"
    assert graders.run(grader=GRADER, model_sample="2", item={"answer": "2"}).reward == 1
    trial = graders.run(grader=GRADER, model_sample="2", item={})
    assert (trial.reward, trial.metadata.errors.invalid_variable_error) == (0, True)
    with pytest.raises(openai.BadRequestError, match="MEGATUNE_ALLOW_PYTHON_GRADERS"):
        graders.validate(
            grader={"type": "python", "name": "p", "source": "def grade(sample, item): return 1"}
        )
    with pytest.raises(openai.BadRequestError, match=r"grader\.input must be a list"):
        graders.validate(grader={"type": "score_model", "name": "s", "model": "toy", "input": []})
