import httpx2
import pytest

from megatune_engine.errors import DownloadError, ModelError
from megatune_engine.models import hub_errors
from megatune_engine.models.hub import locate
from megatune_engine.spec import ModelSource
from testkit.loaded_models import assert_same_bits, stored_tensors
from tests.engine.jobs import run_job, supervised_spec

MODEL = ModelSource(location="org/model")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    """The hub's client has pauses of its own."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_job_rides_out_a_short_outage_and_says_so(hub, tmp_path, status):
    hub.statuses = [status] * 2
    run = run_job(supervised_spec("org/model", tmp_path, max_steps=1), tmp_path)
    assert run.finished
    assert run.warnings[0] == f"Hugging Face answered {status} when asked for org/model. Trying again in 1 s."


def test_an_outage_during_the_weights_download_is_ridden_out_too(hub, tiny_model_folder):
    files, reports = locate(MODEL), []
    hub.statuses = [502] * 15
    assert_same_bits(stored_tensors(files.fetch_weights(reports.append)), stored_tensors(tiny_model_folder))
    assert "Trying again in 1 s." in reports[0].text


def test_a_long_outage_is_told_apart_from_a_refusal(hub, tmp_path):
    spec = supervised_spec("org/model", tmp_path)
    hub.statuses = [503] * 1000
    with pytest.raises(DownloadError, match="answered 503"):
        run_job(spec, tmp_path)
    hub.statuses = [403] * 1000
    with pytest.raises(ModelError, match="answered 403") as refusal:
        run_job(spec, tmp_path)
    assert not isinstance(refusal.value, DownloadError)


def test_a_timeout_may_pass_and_its_signed_address_is_not_repeated():
    expected = pytest.raises(DownloadError, match=r"^Downloading org/model failed with ReadTimeout\.$")
    with expected, hub_errors.explained(MODEL):
        raise httpx2.ReadTimeout("/file?signature=secret")
