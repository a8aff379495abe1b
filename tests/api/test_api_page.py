"""docs/api.md against the OpenAPI document and the code, in both directions."""

import re

import pytest
from openai.types.fine_tuning import FineTuningJob
from openai.types.fine_tuning.jobs import FineTuningJobCheckpoint

from megatune_api import lanes
from megatune_core.errors import ServiceError
from megatune_engine.catalog import METHODS, OWN_HYPERPARAMETERS
from testkit.processes import ROOT

PAGE = (ROOT / "docs/api.md").read_text()


@pytest.fixture
def document(client):
    return client.get("/openapi.json")


def table(heading, number=0):
    """The rows of a table under that heading, as lists of cells."""
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[number].splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def names_in(cell):
    return set(re.findall(r"`(\w+)`", cell))


def keys_of(heading, number=0):
    return {name for row in table(heading, number) for name in names_in(row[0])}


def fields_of(document, schema):
    return set(document["components"]["schemas"][schema]["properties"])


def without_parameter_names(path):
    return re.sub(r"\{\w+\}", "{}", path)


def test_it_lists_every_route_and_no_other(document):
    listed, base = set(), ""
    for row in table("Routes"):
        for methods, path in re.findall(r"`([A-Z, ]+) (\S+)`", row[0]):
            base = base if path.startswith("...") else path
            full_path = without_parameter_names(path.replace("...", base))
            listed |= {(method.lower(), full_path) for method in methods.split(", ")}
    paths = document["paths"].items()
    assert listed == {(method, without_parameter_names(path)) for path, item in paths for method in item}


def test_it_names_every_query_parameter(document):
    operations = [each for item in document["paths"].values() for each in item.values()]
    parameters = [each for operation in operations for each in operation.get("parameters", ())]
    names = {each["name"] for each in parameters if each["in"] == "query"}
    assert {name for name in names if not re.search(rf"[`?&]{name}[`=]", PAGE)} == set()


def test_its_tables_of_requests_have_every_field_and_no_other(document):
    assert keys_of("Creating a job") == fields_of(document, "JobRequest")
    assert keys_of("Hyperparameters") == fields_of(document, "Hyperparameters") - set(OWN_HYPERPARAMETERS)
    assert keys_of("Hyperparameters", 1) == fields_of(document, "LoraSettings")
    assert keys_of("Exports") == fields_of(document, "ExportRequest")
    own = {names_in(method).pop(): names_in(keys) for method, keys in table("Hyperparameters", 2)}
    assert own == {name: set(each.hyperparameters) for name, each in METHODS.items() if each.hyperparameters}


def test_its_tables_of_replies_have_every_field_that_is_not_openais(document):
    known = {*FineTuningJob.model_fields, *fields_of(document, "JobRequest")}
    shown = fields_of(document, "JobObject")
    assert shown - known <= keys_of("The job object") <= shown
    known = set(FineTuningJobCheckpoint.model_fields)
    assert keys_of("Checkpoints") == fields_of(document, "CheckpointObject") - known
    assert keys_of("Previewing a job") == fields_of(document, "Preview")
    assert keys_of("Workers") == fields_of(document, "WorkerObject") - {"object"}


def test_it_has_the_status_and_code_of_every_kind_of_error():
    listed = {
        (int(status), code) for status, codes, _ in table("Errors and limits") for code in names_in(codes)
    }
    kinds = [kind for kind in ServiceError.__subclasses__() if kind.__module__ == ServiceError.__module__]
    assert {(kind.status, kind.code) for kind in kinds} <= listed


def test_it_has_the_sizes_of_the_lanes():
    listed = {(int(own), int(shared.replace(",", ""))) for _, own, shared in table("Turns")}
    assert listed == {(lane.per_project, lane.in_all) for lane in lanes.ALL}
