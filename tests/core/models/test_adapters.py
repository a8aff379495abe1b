import json
import shutil
from dataclasses import asdict, replace
from functools import partial

import pytest
from huggingface_hub import constants

from megatune_core.errors import InvalidRequestError
from megatune_core.models import adapters, lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.settings import Settings
from megatune_engine.spec import Lora
from tests.engine.jobs import run_job, supervised_spec
from tests.engine.models.local_hub import running_hub
from tests.engine.models.peft_adapters import save_peft_adapter


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data", models_dir=tmp_path / "models")


@pytest.fixture
def find(settings):
    return lambda name: adapters.find(name, partial(lookup.resolve_untrained, settings), settings)


@pytest.fixture
def hub(tmp_path, monkeypatch, settings):
    with running_hub(tmp_path, monkeypatch) as server:
        server.first_commit = server.push(write(settings.models_dir / "base", "config.json"))
        yield server


def write(folder, name, **content):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(content))
    return folder


def write_adapter(folder, base, **config):
    return write(folder, "adapter_config.json", base_model_name_or_path=base, **config)


def test_an_adapter_on_the_hub_and_its_base_are_pinned_and_the_cache_serves_offline(
    hub, find, tmp_path, monkeypatch
):
    commit = hub.push(write_adapter(tmp_path / "adapter", "org/model", task_type="SEQ_CLS"), "org/adapter")
    ref = find("org/adapter")
    assert ref == ModelRef(
        name="org/adapter", origin="hub", weights="org/model", weights_name="org/model", revision=hub.first_commit,
        adapter="org/adapter", adapter_origin="hub", adapter_revision=commit, is_reward_model=True,
    )  # fmt: skip
    assert ref.checkpoint_ids == []

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.statuses = [503] * 10
    assert find("org/adapter") == replace(ref, revision=None)


def test_a_stated_revision_of_the_base_is_kept_also_from_a_path_in_the_hub_s_cache(
    hub, find, settings, tmp_path
):
    hub.push(write(tmp_path / "later", "config.json"))
    write_adapter(settings.models_dir / "stated", "org/model", revision=hub.first_commit)
    write_adapter(
        settings.models_dir / "cached", f"/root/hub/models--org--model/snapshots/{hub.first_commit}/"
    )
    for name in ("stated", "cached"):
        assert (find(name).weights, find(name).revision) == ("org/model", hub.first_commit)


@pytest.mark.parametrize("on_hub", [False, True])
def test_only_weights_make_a_folder_with_both_configs_a_whole_model(hub, find, settings, on_hub):
    for name, beside in {"adapter": "config.json", "whole": "model.safetensors"}.items():
        folder = write(write(write_adapter(settings.models_dir / name, "base"), "config.json"), beside)
        hub.push(folder, f"org/{name}")
    prefix = "org/" if on_hub else ""
    assert (find(f"{prefix}adapter").weights, find(f"{prefix}whole").adapter) == ("base", None)


@pytest.mark.parametrize(
    ("base", "config", "cause"),
    [
        ("{models}/base", {}, "a path is never followed"),
        ("../models/base", {}, "a path is never followed"),
        (r"C:\models\base", {}, "a path is never followed"),
        ("..", {}, "A path is never accepted"),
        ("outputs/merged", {}, "There is no model 'outputs/merged'"),
        ("org/model", {"revision": "gone"}, "org/model has no revision 'gone'"),
        ("org/model", {"revision": "a/../../b"}, "not a branch"),
        ("mine", {}, "mine is an adapter too"),
        (None, {}, "names none"),
    ],
)
def test_a_base_that_cannot_be_used_is_refused_with_what_to_do(hub, find, settings, base, config, cause):
    write_adapter(settings.models_dir / "mine", base and base.format(models=settings.models_dir), **config)
    with pytest.raises(InvalidRequestError, match="set base_model_name_or_path") as refusal:
        find("mine")
    assert cause in str(refusal.value)
    assert refusal.value.param == "model"


def test_a_reference_of_the_first_release_names_an_adapter_by_its_checkpoint(settings, tmp_path):
    stored = {
        "name": "ft:a",
        "origin": "hub",
        "weights": "org/model",
        "weights_name": "org/model",
        "adapter": "ckpt",
    }
    ref = ModelRef(**stored)
    assert ref.checkpoint_ids == ["ckpt"]
    assert lookup.source_of(ref, settings, tmp_path.joinpath).adapter == tmp_path / "ckpt"


def test_a_job_resumes_on_what_it_began_with_and_its_checkpoint_names_the_base(
    hub, find, settings, tiny_model_folder, tmp_path
):
    base_commit = hub.push(tiny_model_folder)
    hub.push(save_peft_adapter(tiny_model_folder, tmp_path / "first", named="org/model"), "org/adapter")
    stored = json.dumps(asdict(find("org/adapter")))

    def run(folder, **options):
        spec = supervised_spec(tiny_model_folder, tmp_path, max_steps=2, lora=Lora(rank=4))
        model = lookup.source_of(ModelRef(**json.loads(stored)), settings, tmp_path.joinpath)
        return run_job(replace(spec, model=model), tmp_path / folder, **options)

    paused = run("paused", stop_after=1)
    hub.push(save_peft_adapter(tiny_model_folder, tmp_path / "later", named="org/model", r=2), "org/adapter")
    hub.push(write(tmp_path / "later-base", "config.json"))
    shutil.rmtree(tmp_path / "cache")  # as on another worker
    resumed = run("resumed", resume_from=paused.last_checkpoint)

    assert resumed.finished
    made = shutil.copytree(resumed.last_checkpoint / "model", settings.models_dir / "made")
    assert (find("made").weights, find("made").revision) == ("org/model", base_commit)
    assert "| Earlier adapter | `org/adapter` |" in (made / "README.md").read_text()
