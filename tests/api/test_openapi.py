import subprocess
import sys

import pytest

from testkit.service import run_service


def test_every_operation_has_a_distinct_id_and_typed_errors(client):
    operations = [each for item in client.get("/openapi.json")["paths"].values() for each in item.values()]
    assert len({each["operationId"] for each in operations}) == len(operations) > 30
    assert all("default" in each["responses"] and "422" not in each["responses"] for each in operations)


def test_every_operation_is_described_and_a_method_s_own_hyperparameters_name_it(client):
    document = client.get("/openapi.json")
    operations = [each for item in document["paths"].values() for each in item.values()]
    assert [each["operationId"] for each in operations if not each.get("description")] == []
    beta = document["components"]["schemas"]["Hyperparameters"]["properties"]["beta"]["description"]
    assert "in dpo it must be above 0" in beta
    assert "in reinforcement it must be 0 or more" in beta


def test_no_choice_is_a_const_which_generated_clients_would_take_for_the_only_one(client):
    schemas = client.get("/openapi.json")["components"]["schemas"]
    assert schemas["ShownHyperparameters"]["properties"]["batch_size"]["anyOf"] == [
        {"type": "integer"},
        {"type": "string", "enum": ["auto"]},
    ]
    fields = [field for schema in schemas.values() for field in schema.get("properties", {}).values()]
    assert not [choice for field in fields for choice in field.get("anyOf", []) if "const" in choice]


@pytest.mark.timeout(900)
def test_schemathesis_finds_no_server_error(postgresql, tmp_path):
    """On PostgreSQL, the stricter database. With no worker, chat has only its 503 to give, so it is left out."""
    settings = {"database_url": postgresql.new_database(), "max_upload_bytes": 10**6}
    with run_service(tmp_path, toy=True, **settings) as service:
        job = service.train()
        service.workers[0].stop()
        known = {
            "job_id": job["id"],
            "file_id": job["training_file"],
            "checkpoint_id": service.checkpoints(job["id"])[0]["id"],
        }
        lines = ["[[operations]]", 'include-method = "GET"', "[operations.parameters]"]
        (tmp_path / "schemathesis.toml").write_text(
            "\n".join(lines + [f'"path.{k}" = "{v}"' for k, v in known.items()])
        )
        flags = (
            "--checks not_a_server_error,response_schema_conformance --phases examples,fuzzing --max-examples 15 "
            "--seed 1 --suppress-health-check all --exclude-path /v1/chat/completions"
        )
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{service.url}/openapi.json",
            *flags.split(),
        ]
        command += ["--header", f"Authorization: Bearer {service.api_key}"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
