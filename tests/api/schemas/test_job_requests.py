import json

import pytest

from testkit.client import JOBS, error_of

HYPERPARAMETERS = "method.supervised.hyperparameters"


def refusal(client, body, status=400):
    return error_of(client.http.post(JOBS, content=json.dumps(body)), status)


@pytest.mark.parametrize(
    ("given", "param", "cause"),
    [
        ({"learning_rte": 1}, "learning_rte", "not a known field"),
        ({"n_epochs": 0}, "n_epochs", "between 1 and"),
        ({"n_epochs": 10**30}, "n_epochs", "between 1 and"),
        ({"batch_size": "4"}, "batch_size", "valid integer"),
        ({"batch_size": True}, "batch_size", "valid integer"),
        ({"learning_rate": float("nan")}, "learning_rate", "finite"),
        ({"lr_schedule": "step"}, "lr_schedule", "'cosine'"),
        ({"beta": 0.1}, "beta", "not to supervised"),
        ({"lora": {"rank": 0}}, "lora.rank", "between 1 and"),
        ({"lora": {"base_precision": "int8"}}, "lora.base_precision", "'nf4'"),
        ({"lora": {"experts": True, "dropout": 0.1}}, "lora.dropout", "lora.experts"),
        ({"lora": "auto"}, "lora", "must be a JSON object"),
        ({"lora": {"r": 8}}, "lora.r", "not a known field"),
    ],
)
def test_a_bad_hyperparameter_is_named_with_its_cause(client, given, param, cause):
    error = refusal(client, client.job_body(**given))
    assert error["param"] == f"{HYPERPARAMETERS}.{param}"
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"training_file": "file-none"}, "training_file"),
        ({"validation_file": "file-none"}, "validation_file"),
        ({"columns": {"promt": "text"}}, "columns"),
        ({"method": {"dpo": {}}}, "method.dpo"),
        ({"method": {"type": "reinforcement"}}, "method.reinforcement.grader"),
        (
            {"method": {"type": "reinforcement", "reinforcement": {"grader": {"type": "x"}}}},
            "method.reinforcement.grader.type",
        ),
        ({"method": {"type": "dpo"}}, "training_file"),
        ({"hyperparameters": {"n_epochs": 3}}, f"{HYPERPARAMETERS}.n_epochs"),
        ({"priority": "high"}, "priority"),
        ({"suffix": "a\x00"}, "suffix"),
        ({"metadata": {"a": "\ud800"}}, "metadata.a"),
    ],
)
def test_a_bad_field_is_named(client, change, param):
    assert refusal(client, client.job_body(n_epochs=2) | change)["param"] == param
    assert client.get(JOBS)["data"] == []
