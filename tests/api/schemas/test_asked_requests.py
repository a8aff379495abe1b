import pytest

from megatune_core.db.tables import Job
from megatune_engine.catalog import METHODS
from testkit.client import JOBS, chat_rows
from testkit.service import run_service

ROWS = {
    "demonstrations": chat_rows(),
    "labelled": chat_rows(label=True),
    "pairs": [{"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}],
    "prompts": [{"prompt": "1+1?", "answer": "2"}],
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_service(tmp_path_factory.mktemp("asked"), toy=True, allow_python_graders=True) as service:
        yield service


def request_of(service, body):
    """Having checked that it makes the same job again."""
    first = service.post(JOBS, body)["id"]
    request = service.get(f"{JOBS}/{first}/request")
    second = service.post(JOBS, request)["id"]
    stored = []
    for job_id in (first, second):
        service.http.post(f"{JOBS}/{job_id}/cancel")
        with service.db.read() as session:
            job = session.get(Job, job_id)
        stored.append((job.recipe, job.priority, job.suffix, job.labels or None, job.integrations))
    assert first != second
    assert stored[0] == stored[1]
    return request


@pytest.mark.parametrize("name", METHODS)
def test_every_method_gives_back_its_request(service, name):
    method = METHODS[name]
    settings = {key: setting.default for key, setting in method.hyperparameters.items() if key != "margin"}
    if method.takes_grader:
        settings["grader"] = {"type": "math_answer", "reference": "{{item.answer}}"}
        settings["environment"] = {"source": "def call(name, arguments, item, state): ..."}
        settings["max_turns"] = 2
    if method.takes_teacher:
        settings["teacher"] = "toy"
    body = service.job_body(rows=ROWS[method.data], method=name, **settings)
    assert request_of(service, body) == body


def test_every_field_comes_back_with_the_zeros_and_empty_values_that_mean_something(service):
    lora = {"rank": 4, "alpha": 2.0, "dropout": 0.1, "target_modules": ["q_proj"], "train_tokens": []}
    lora |= {"merge": True, "base_precision": "nf4"}
    body = service.job_body(seed=2**63 - 1, max_grad_norm=0, keep_best=False, resumable=False, lora=lora)
    table = service.upload(b"ask,say\na,b\n", "a.csv")["id"]
    body |= {
        "training_files": [
            {"file": body.pop("training_file"), "repeat": 0.5, "columns": {}},
            {"file": table, "repeat": 1},
        ],
        "columns": {"prompt": "ask", "completion": "say"},
        "validation_file": table,
        "chat_template": "{{ messages }}",
        "new_tokens": ["<a>"],
        "priority": -3,
        "suffix": "again",
        "metadata": {"team": "search"},
        "integrations": [{"type": "mlflow", "mlflow": {"experiment": "e"}}],
    }
    assert request_of(service, body) == body


def test_defaults_are_left_out_but_for_the_rank_and_the_seed(service):
    lora = {"rank": "auto", "dropout": 0, "merge": False, "base_precision": "auto", "experts": False}
    body = service.job_body(seed=None, batch_size="auto", resumable=True, lora=lora)
    body |= {"hyperparameters": {"n_epochs": 2}, "validation_split": 0.25}
    request = request_of(service, body | {"priority": 0, "metadata": {}, "columns": {}, "new_tokens": []})
    assert isinstance(request.pop("seed"), int)
    assert request == {
        "model": "toy",
        "training_file": body["training_file"],
        "validation_split": 0.25,
        "method": {
            "type": "supervised",
            "supervised": {"hyperparameters": {"n_epochs": 2, "lora": {"rank": 16}}},
        },
    }


def test_what_the_plan_resolved_is_left_out(service):
    body = service.job_body(service.train()["fine_tuned_model"], seed=0)
    job = service.wait_for(service.post(JOBS, body)["id"], "succeeded")
    assert job["hyperparameters"]["batch_size"] == 4
    assert service.get(f"{JOBS}/{job['id']}/request") == body
