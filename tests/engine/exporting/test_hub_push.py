import hashlib
import random
import subprocess
import sys

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from huggingface_hub.utils._xet import abort_xet_session

from megatune_engine.errors import CheckpointError, ConfigError, DownloadError
from megatune_engine.exporting.hub_push import push
from megatune_engine.exporting.spec import HubRepo, PushSpec
from megatune_engine.reports import Message, Progress
from testkit.writable_hub import TOKEN, Repo, run_writable_hub

# The hub's client says this of its own call for each upload.
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=<...>' to upload")

MODEL = {
    "README.md": b"---\ntags:\n- megatune\n---\n# A model\n",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
    "config.json": b"{}",
    "model-00001-of-00002.safetensors": random.Random(0).randbytes(5 * 2**19),  # in three parts
    "model-00002-of-00002.safetensors": b"in one part",
    "model.safetensors.index.json": b"{}",
}


@pytest.fixture
def hub(monkeypatch):
    """The client has read its variables already, so its constants are set too."""
    with run_writable_hub() as hub:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # between the client's own tries
        yield hub


@pytest.fixture
def files(tmp_path):
    for name, content in MODEL.items():
        (tmp_path / "files" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "files" / name).write_bytes(content)
    return tmp_path / "files"


def pushed(files, repo="me/model", private=True):
    reports = []
    spec = PushSpec(files=files, to=HubRepo(repo=repo, private=private))
    return push(spec, folder=files.with_name("work"), report=reports.append), reports


@pytest.mark.parametrize(("repo", "private"), [("me/model", True), ("model", False)])
def test_every_file_arrives_in_one_commit_and_nothing_is_written_here(hub, files, repo, private):
    before = set(files.rglob("*"))
    url, _ = pushed(files, repo, private)
    assert hub.repos == {"me/model": Repo(private, MODEL, commits=1)}
    assert url == f"{hub.url}/me/model/commit/{hub.repos['me/model'].head}"
    assert len(hub.large_files) == 2
    assert set(files.rglob("*")) == before


def test_progress_comes_while_a_large_file_is_sent(hub, files):
    _, reports = pushed(files)
    done = [report.done for report in reports if isinstance(report, Progress)]
    assert done[-1] == reports[-1].total == sum(map(len, MODEL.values()))
    assert any(2**20 < count < 2**21 for count in done)


def test_a_push_through_xet_as_the_client_makes_by_default(hub, files, tmp_path, monkeypatch, request):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "cache"))
    request.addfinalizer(abort_xet_session)  # its threads would outlive the test
    hub.xet_folder, hub.faults["xet"] = tmp_path / "xet", 403
    with pytest.raises(ConfigError, match="answered 403"):
        pushed(files)
    hub.faults.clear()
    pushed(files)
    large = {name: hashlib.sha256(MODEL[name]).hexdigest() for name in MODEL if name.endswith(".safetensors")}
    assert hub.repos["me/model"].files == MODEL | large
    assert sum(path.stat().st_size for path in hub.xet_folder.rglob("*")) > 2**21


def test_a_second_push_sends_and_commits_nothing(hub, files):
    first, _ = pushed(files)
    received = hub.received_bytes
    assert pushed(files)[0] == first
    assert (hub.received_bytes, hub.repos["me/model"].commits) == (received, 1)


def test_an_earlier_models_files_go_and_the_owners_other_files_stay(hub, files):
    earlier = (
        "model.safetensors adapter_config.json adapter_model.safetensors pytorch_model.bin model-Q4_K_M.gguf"
    )
    earlier += (
        " Modelfile added_tokens.json chat_template.jinja additional_chat_templates/rag.jinja config.json"
    )
    others = dict.fromkeys(
        [".gitattributes", "training_config.json", "logo.png", "v1/model.safetensors"], b"mine"
    )
    hub.repos["me/model"] = Repo(True, dict.fromkeys(earlier.split(), b"old") | others)
    _, reports = pushed(files)
    assert hub.repos["me/model"] == Repo(True, MODEL | others, commits=1)
    assert "model.safetensors, adapter_config.json" in reports[-1].text


def test_a_private_model_never_reaches_a_public_repository(hub, files):
    hub.repos["me/model"] = Repo(private=False)
    with pytest.raises(ConfigError, match="me/model exists and is public") as refusal:
        pushed(files)
    assert refusal.value.param == "push_to_hub.repo"
    assert (hub.repos["me/model"], hub.received_bytes) == (Repo(private=False), 0)


def test_a_private_repository_is_not_made_public(hub, files):
    hub.repos["me/model"] = Repo(private=True)
    _, reports = pushed(files, private=False)
    assert hub.repos["me/model"] == Repo(True, MODEL, commits=1)
    assert [each.level for each in reports if isinstance(each, Message)] == ["warn"]


@pytest.mark.parametrize(
    ("token", "repo", "cause"),
    [
        ("", "me/model", "needs HF_TOKEN"),
        ("hf_revoked", "me/model", "401.*Invalid credentials.*HF_TOKEN"),
        (TOKEN, "others/new", "403.*rights to create.*HF_TOKEN"),
        (TOKEN, "others/model", "403.*may not write.*HF_TOKEN"),
    ],
)
def test_a_token_that_may_not_write_is_a_final_error(hub, files, monkeypatch, token, repo, cause):
    hub.repos["others/model"] = Repo(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ConfigError, match=cause) as refusal:
        pushed(files, repo)
    assert refusal.value.param == "push_to_hub.repo"
    assert "hf_" not in str(refusal.value)


@pytest.mark.parametrize("route", ["create", "info", "preupload", "batch", "part", "complete", "commit"])
@pytest.mark.parametrize("status", [429, 503, None])
def test_after_a_passing_fault_at_any_point_the_next_try_succeeds(hub, files, route, status):
    hub.faults[route] = status
    with pytest.raises(DownloadError, match=f"answered {status}" if status else "broke off"):
        pushed(files)
    assert not any(repo.files for repo in hub.repos.values())
    hub.faults.clear()
    pushed(files)
    assert hub.repos["me/model"] == Repo(True, MODEL, commits=1)


@pytest.mark.parametrize(("route", "status"), [("validate", 400), ("batch", 413), ("part", 400)])
def test_what_the_hub_refuses_is_not_tried_again(hub, files, route, status):
    hub.faults[route] = status
    with pytest.raises(ConfigError, match="me/model"):
        pushed(files)


def test_a_worker_that_is_offline_says_so(hub, files, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        pushed(files)


def test_a_folder_that_is_gone_does_not_empty_the_repository(hub, tmp_path):
    hub.repos["me/model"] = Repo(True, dict(MODEL))
    with pytest.raises(CheckpointError, match="missing"):
        pushed(tmp_path / "unmounted")
    assert hub.repos["me/model"].files == MODEL


@pytest.mark.parametrize(
    "repo",
    ["", "a/b/c", "me/", "me/my model", "me/../x", "https://huggingface.co/me/x", "me/x\n", "me/" + "x" * 97],
)
def test_a_name_that_the_hub_would_refuse_is_refused_at_once(repo):
    with pytest.raises(ConfigError, match="not a Hugging Face repository id") as refusal:
        HubRepo(repo=repo)
    assert refusal.value.param == "push_to_hub.repo"


def test_checking_a_name_imports_no_torch():
    code = "import sys; from megatune_engine.exporting.spec import HubRepo; HubRepo(repo='a/b'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"huggingface_hub", "torch"} & set(modules.split()) == {"huggingface_hub"}
