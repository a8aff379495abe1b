"""Each check plans the changed job afresh, from its hyperparameters, as a user who took the advice would."""

import dataclasses
import functools
import random

import pytest
import torch

from megatune_engine.errors import CapacityError
from megatune_engine.models.hub import locate
from megatune_engine.spec import Hyperparameters, JobSpec, Lora, ModelSource
from megatune_engine.system.machine import Machine
from megatune_engine.training.advice import Advisor
from megatune_engine.training.model_plan import plan_model, size_model
from megatune_engine.training.prepare import prepare_job, skeleton_for
from megatune_engine.training.sizing import Sizing
from testkit.loaded_models import ignore
from testkit.shapes import large_shape, shape
from tests.engine.jobs import write_jsonl

GB = 10**9
SKELETONS = {}
PLACES = {"GPU memory": "gpu_bytes", "host memory": "host_bytes", "disk": "disk_bytes"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder with nothing but a config."""

    @functools.cache
    def source(name, layers=None):
        folder = tmp_path_factory.mktemp(name)
        (shape if name == "7b" else large_shape)(name, layers).save_pretrained(folder)
        return ModelSource(location=str(folder))

    return source


@pytest.fixture(autouse=True)
def _skeletons_are_built_once(monkeypatch):
    """Building them is most of the time that planning takes, and none is ever changed."""

    def once(files, *rest):
        key = (files.folder, *map(repr, rest))
        if key not in SKELETONS:
            SKELETONS[key] = skeleton_for(files, *rest)
        return SKELETONS[key]

    for module in ("advice", "model_plan"):
        monkeypatch.setattr(f"megatune_engine.training.{module}.skeleton_for", once)


def machine(gpu=80, host=130, disk=10_000):
    return Machine("a GPU", int(gpu * GB), int(host * GB), int(disk * GB), cores=16)


def changed(settings, changes):
    of_lora = {name.removeprefix("lora."): value for name, value in changes.items() if "." in name}
    own = {name: None if value == "auto" else value for name, value in changes.items() if "lora" not in name}
    if of_lora or "lora" in changes:
        own["lora"] = dataclasses.replace(settings.lora or Lora(), **of_lora)
    return dataclasses.replace(settings, **own)


def fits(source, on, method, settings):
    return size_model(locate(source), on, method, settings, None).planner(on).fitting_plan() is not None


def random_job(model, draw):
    name, layers = draw.choice([("7b", 6), ("gpt-oss-120b", 2), ("qwen3-235b", 2), ("deepseek-v3", 4)])
    precision = draw.choice(["auto", "bf16", "fp8"])
    lora = Lora(
        base_precision=precision, merge=draw.random() < 0.3, experts=name != "7b" and draw.random() < 0.5
    )
    settings = Hyperparameters(
        batch_size=draw.choice([1, 8, 96]),
        max_seq_len=draw.choice([512, 4096]),
        optimizer_state=draw.choice([None, "full"]),
        lora=draw.choice([None, lora]),
    )
    sizes = (2 ** draw.uniform(*powers) for powers in ((1, 4.5), (2, 5.5), (-1, 8)))
    return model(name, layers), machine(*sizes), draw.choice(["supervised", "dpo", "reinforcement"]), settings


def test_every_suggested_change_makes_the_job_fit_and_the_least_is_the_least(model):
    draw, suggested, short_of = random.Random(0), set(), set()
    for _ in range(40):
        source, on, method, settings = random_job(model, draw)
        sizing = size_model(locate(source), on, method, settings, None)
        if sizing.planner(on).fitting_plan():
            continue
        advice = Advisor(sizing, on).advise()
        assert bool(advice.options) != bool(advice.shortfalls)
        for changes in advice.options:
            assert fits(source, on, method, changed(settings, changes)), changes
            suggested |= changes.keys()
        if advice.shortfalls:
            enough = dataclasses.replace(
                on, **{PLACES[each.place]: each.needed for each in advice.shortfalls}
            )
            assert fits(source, enough, method, changed(settings, advice.least))
            for place, needed, _ in advice.shortfalls:
                less = dataclasses.replace(enough, **{PLACES[place]: int(0.98 * needed)})
                assert not Advisor(sizing, less).advise().options, place
                short_of.add(place)
    assert suggested >= {
        "batch_size",
        "max_seq_len",
        "lora",
        "lora.base_precision",
        "lora.merge",
    }
    assert short_of >= {"GPU memory", "host memory"}


@pytest.mark.parametrize(
    ("on", "settings", "said"),
    [
        (
            machine(host=90, disk=110),
            {"optimizer_state": "full"},
            r'90\.0 GB is free\. Try optimizer_state "auto"; or',
        ),
        (machine(disk=30), {}, r"GB of disk, and 30\.0 GB is free\. Try resumable false; or lora\.$"),
        (machine(host=25), {}, r"With 65,536 tokens a step and .* Try lora\.$"),
        (machine(host=10), {}, r'Try lora and lora\.base_precision "nf4"\.$'),
        (
            machine(host=5),
            {},
            r'larger machine: at the least, with .*"nf4", it takes 8\.\d GB of host memory, and 5\.0',
        ),
        (
            machine(gpu=1, host=900),
            {},
            r"larger machine: .* it takes \d\.\d GB of GPU memory, and 1\.0 GB is free\.$",
        ),
    ],
)
def test_a_job_that_cannot_fit_is_told_the_sizes_and_what_would(model, on, settings, said):
    with pytest.raises(CapacityError, match=said):
        plan_model(model("7b"), machine=on, hyperparameters=Hyperparameters(**settings))


def test_a_70b_job_whose_activations_do_not_fit_is_told_a_step_that_does(model):
    with pytest.raises(
        CapacityError, match=r"Try batch_size 8 \(16384 tokens a step\); or lora\.base_precision"
    ):
        plan_model(model("llama-70b"), machine=machine(24, 150), hyperparameters=Hyperparameters(lora=Lora()))


@pytest.mark.parametrize(
    ("name", "precision", "host", "packed_as"),
    [
        ("gpt-oss-120b", "auto", 96, "mxfp4"),
        ("llama-70b", "nf4", 64, "nf4"),
        ("qwen3-235b", "nf4", 192, "nf4"),
        ("deepseek-v3", "auto", 768, "fp8"),
    ],
)
def test_todays_large_models_fit_a_24_gb_card(model, name, precision, host, packed_as):
    settings = Hyperparameters(lora=Lora(base_precision=precision))
    plan = plan_model(model(name), machine=machine(24, host), hyperparameters=settings, tokens_per_step=8192)
    assert (plan["packed_as"], plan["optimizer_state"], plan["state_on_disk"]) == (packed_as, "full", False)


def test_packing_is_not_taken_to_help_a_gpu_that_has_no_room_to_decode(model):
    settings = Hyperparameters(lora=Lora(), max_seq_len=16_384)
    with pytest.raises(CapacityError, match=r"Try max_seq_len \d+ \(\d+ tokens a step\)\.$"):
        plan_model(model("llama-70b", 4), machine=machine(6, 400), hyperparameters=settings)


def test_a_plan_for_reinforcement_times_its_rollouts_and_warns_if_they_stream(model):
    short, long = (
        plan_model(
            model("7b"),
            machine=machine(12, 200),
            method="reinforcement",
            hyperparameters=Hyperparameters(lora=Lora(), batch_size=2, max_new_tokens=tokens),
        )
        for tokens in (16, 256)
    )
    assert long["step_seconds"] > 2 * short["step_seconds"]
    assert long["warnings"][0].startswith("Rollouts will be slow")


@pytest.mark.parametrize(
    ("row", "shortest", "tokens"),
    [({"prompt": "a" * 600, "completion": "b" * 1300}, 1024, 1024), ({"text": "a" * 1900}, 256, 1900)],
    ids=["long prompts", "documents"],
)
def test_rows_are_never_cut_into_their_prompts_and_documents_not_at_all(
    tiny_model_folder, tmp_path, row, shortest, tokens
):
    spec = JobSpec(
        model=ModelSource(location=str(tiny_model_folder)),
        training_file=write_jsonl(tmp_path / "a.jsonl", [row]),
    )
    sizing = Sizing.of_job(prepare_job(spec, torch.float32, tmp_path, ignore))
    *_, shorter_rows = Advisor(sizing, machine())._remedies([])
    assert shorter_rows[-1] == {"max_seq_len": shortest}
    assert sizing.data.cut_to(shortest).longest_example == pytest.approx(tokens, abs=2)
