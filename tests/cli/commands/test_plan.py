import shutil

import pytest

from megatune_cli.commands.plan import parse_size
from testkit.shapes import large_shape
from tests.engine.models.peft_adapters import save_peft_adapter


@pytest.mark.parametrize(
    ("text", "size"), [("80GB", 80 * 10**9), ("1.5 tb", 15 * 10**11), ("512GiB", 2**39), ("24G", 24 * 10**9)]
)
def test_sizes_are_decimal_unless_they_say_otherwise(text, size):
    assert parse_size(text) == size


def test_a_plan_is_for_the_machine_that_the_flags_describe(terminal, tiny_model_folder):
    terminal.set(MEGATUNE_MODELS_DIR=tiny_model_folder.parent)
    machine = "--gpu-memory 141GB --host-memory 1.5TB"
    plan = terminal(f"plan tiny {machine} --set optimizer_state=lean --json").json
    assert (plan["machine"]["gpu_bytes"], plan["machine"]["host_bytes"]) == (141 * 10**9, 15 * 10**11)
    assert plan["optimizer_state"] == "lean"
    assert plan["gpu_bytes"] > 0

    shown = terminal(f"plan {tiny_model_folder} {machine} --lora-rank 2").out
    assert "of 141.0 GB" in shown
    assert "all trained" not in shown


@pytest.mark.parametrize(
    ("flags", "exits", "message"),
    [
        ("--host-memory 1MB", 1, "memory"),
        ("--gpu voodoo", 2, "The known ones are"),
        ("--gpu-memory 80", 2, "80GB"),
        ("--set lora.rnak=2", 2, "lora.rnak: no such hyperparameter"),
        ("--batch-size 0", 2, "batch_size"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(terminal, tiny_model_folder, flags, exits, message):
    assert message in terminal(f"plan {tiny_model_folder} {flags}", exits=exits).err


@pytest.mark.parametrize("name", ["ft:tiny:default::0", "ftjob-0", "ftjob-0:best", "ftckpt_0", "ftexport-0"])
def test_a_trained_model_is_refused_without_asking_the_hub(terminal, name):
    assert f"Only the service knows {name}" in terminal(f"plan {name}", exits=2).err


@pytest.mark.parametrize("value", ["auto", "null"])
def test_auto_leaves_any_hyperparameter_at_its_default_as_in_a_job(terminal, tiny_model_folder, value):
    def trained(flags):
        return terminal(f"plan {tiny_model_folder} {flags} --json").json["trainable_parameters"]

    names = ("batch_size", "resumable", "lora.rank", "lora.alpha", "lora.target_modules", "lora.train_tokens")
    assert trained(" ".join(f"--set {name}={value}" for name in names)) == trained("--lora-rank 16")


def test_a_folder_is_planned_where_it_lies_and_an_adapter_on_its_base(terminal, tiny_model_folder, tmp_path):
    terminal.set(MEGATUNE_MODELS_DIR=shutil.copytree(tiny_model_folder, tmp_path / "models/tiny").parent)
    save_peft_adapter(tiny_model_folder, tmp_path / "models/tuned", named="tiny")

    def trained(arguments):
        return terminal(f"plan {arguments} --json").json["trainable_parameters"]

    same_lora = trained("./models/tiny --lora-rank 4 --set lora.target_modules=[q_proj,v_proj]")
    assert trained("./models/tuned --lora-rank 4") == trained("tuned --lora-rank 4") == same_lora
    assert trained("models/tuned/") == trained("tiny") > same_lora
    assert "There is no folder at ./gone" in terminal("plan ./gone", exits=2).err


def test_a_named_gpu_gives_its_memory_and_its_speed(terminal, tmp_path):
    large_shape("gpt-oss-120b", 4).save_pretrained(tmp_path / "model")
    asked = f"plan {tmp_path / 'model'} --host-memory 96GB --lora-rank 8"
    plan = terminal(f"{asked} --gpu h100 --json").json
    assert (plan["device"], plan["machine"]["gpu_bytes"], plan["timed_as"]) == ("H100", 80 * 10**9, None)
    assert 0.1 < plan["step_seconds"] < 2
    shown = " ".join(terminal(f"{asked} --gpu-memory 24GB").out.split())
    assert "packed as mxfp4" in shown
    assert "if the GPU is as fast as the RTX 4090" in shown
    assert "No adapter touches the routed experts" in shown
