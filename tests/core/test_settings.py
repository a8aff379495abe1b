import json
import re

import pytest

from megatune_core.db.database import Database
from megatune_core.errors import ServiceError
from megatune_core.processes.redaction import environment_for_engine, redact
from megatune_core.settings import Settings, load_settings, read_settings
from testkit.processes import ROOT


def test_the_manual_lists_every_setting_with_its_default():
    section = (ROOT / "docs/deployment.md").read_text().partition("\n## Settings")[2].partition("\n#")[0]
    listed = dict(re.findall(r"^\| `([A-Z_]+[A-Z])` \| `?([^|`]+)`? \|", section, re.MULTILINE))
    assert listed.keys() == {name.upper() for name in Settings.model_fields}
    for name, field in Settings.model_fields.items():
        if (default := field.get_default(call_default_factory=True)) not in (None, (), {}):
            assert listed[name.upper()] == str(default).lower(), name


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("MEGATUNE_LEASE_SECONDS", "soon")
    with pytest.raises(ServiceError, match="MEGATUNE_LEASE_SECONDS: Input should be a valid number"):
        read_settings()


def test_a_database_of_another_kind_is_refused_without_its_password():
    with pytest.raises(ServiceError, match="MEGATUNE_DATABASE_URL") as raised:
        Database(Settings(database_url="mysql://me:hunter2@127.0.0.1/db"))
    assert "hunter2" not in str(raised.value)


def test_without_redis_the_broker_is_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    assert Settings(data_dir=tmp_path).broker == f"sqla+sqlite:///{tmp_path}/broker.db"


def test_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("MEGATUNE_API_KEY", "operator-secret")
    text = (
        f"operator-secret redis://:pw@127.0.0.1 postgresql://me:pw@db/x mt-{'a' * 64} http://127.0.0.1:80/a@b"
    )
    assert redact(text) == "*** redis://:***@127.0.0.1 postgresql://me:***@db/x *** http://127.0.0.1:80/a@b"


SERVER = {"base_url": "https://judge.invalid:8443/v1", "model": "m", "api_key_env": "MEGATUNE_JUDGE_KEY"}


@pytest.mark.parametrize(
    ("judges", "words"),
    [
        ("{big: sk-secret}", "it is not JSON, at character 2"),
        (["sk-secret"], "it must map names to servers"),
        ({"big": "sk-secret"}, "big must have base_url and model"),
        ({"big": SERVER | {"api_key": "sk-secret"}}, "nothing else but api_key_env"),
        ({"big": SERVER | {"api_key_env": "sk-secret"}}, "the name of an environment variable"),
        ({"big": SERVER | {"model": None}}, "the model of big"),
        ({"big": SERVER | {"base_url": "judge.invalid/v1"}}, "the base_url of big"),
        ({"big": SERVER | {"base_url": "https://me:sk-secret@judge.invalid/v1"}}, "no password"),
        ({"big": SERVER | {"base_url": "https://judge.invalid:99999/v1"}}, "the base_url of big"),
        ({"big": SERVER | {"base_url": "https://judge.invalid/v1/chat/completions"}}, "the base_url of big"),
        ({"ft:big": SERVER}, "a judge's name may have"),
        ({"big": SERVER}, "api_key_env of big names is not set"),
    ],
)
def test_bad_judges_are_refused_at_the_start_without_quoting_a_value(judges, words, monkeypatch, tmp_path):
    monkeypatch.setenv("MEGATUNE_JUDGES", judges if isinstance(judges, str) else json.dumps(judges))
    with pytest.raises(ServiceError, match=f"^MEGATUNE_JUDGES: .*{words}") as raised:
        load_settings(tmp_path)
    assert "sk-secret" not in str(raised.value)


def test_a_judges_key_reaches_the_engine_and_no_log(monkeypatch, tmp_path):
    monkeypatch.setenv("MEGATUNE_JUDGES", json.dumps({"big": SERVER}))
    monkeypatch.setenv("MEGATUNE_JUDGE_KEY", "sk-secret")
    assert load_settings(tmp_path).judges["big"].base_url == SERVER["base_url"]
    assert [name for name in environment_for_engine() if name.startswith("MEGATUNE_")] == [
        "MEGATUNE_JUDGE_KEY"
    ]
    assert redact(f"sk-secret for {SERVER['base_url']}/chat") == "*** for ***/chat"
