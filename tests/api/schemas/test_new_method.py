"""One new file in the engine's `methods/` is all that the API needs."""

import pytest

from testkit.client import JOBS, error_of
from testkit.service import run_service
from tests.new_method import GRADER, ROWS, environment_with_new_method


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new-method")
    with run_service(folder, toy=True, environment=environment_with_new_method(folder)) as service:
        yield service


def test_its_job_runs_and_shows_its_own_hyperparameters(service):
    given = {"candidates": 6, "keep_ties": True}
    job = service.train(rows=ROWS, method="best_of_n", grader=GRADER, pick="auto", **given)
    shown = job["method"]["best_of_n"]
    assert (job["method"]["type"], shown["grader"]) == ("best_of_n", GRADER)
    assert given.items() <= shown["hyperparameters"].items()


@pytest.mark.parametrize(
    ("method", "given", "param", "cause"),
    [
        ("best_of_n", {"grader": GRADER, "candidates": 1}, "hyperparameters.candidates", "between 2 and"),
        ("best_of_n", {"grader": GRADER, "candidates": "6"}, "hyperparameters.candidates", "valid integer"),
        ("best_of_n", {"grader": {"type": "x"}}, "grader.type", "string_check"),
        ("best_of_n", {}, "grader", "required"),
        ("supervised", {"pick": "best"}, "hyperparameters.pick", "applies to best_of_n"),
    ],
)
def test_its_mistakes_are_named(service, method, given, param, cause):
    error = error_of(service.http.post(JOBS, json=service.job_body(rows=ROWS, method=method, **given)), 400)
    assert error["param"] == f"method.{method}.{param}"
    assert cause in error["message"]


def test_openapi_describes_it(service):
    schemas = service.get("/openapi.json")["components"]["schemas"]
    for name, settings in [("MethodRequest", "ReinforcementSettings"), ("ShownMethod", "ShownReinforcement")]:
        fields = schemas[name]["properties"]
        assert "best_of_n" in fields["type"]["enum"]
        assert {"$ref": f"#/components/schemas/{settings}"} in fields["best_of_n"]["anyOf"]
    assert {"type": "boolean"} in schemas["Hyperparameters"]["properties"]["keep_ties"]["anyOf"]
