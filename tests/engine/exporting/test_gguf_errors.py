import shutil
import subprocess
from subprocess import CalledProcessError
from typing import get_args

import pytest

from megatune_engine.errors import CapacityError, ConfigError, ModelError
from megatune_engine.exporting import capacity, gguf
from megatune_engine.exporting.conversion import convert
from megatune_engine.exporting.llama_cpp import CONVERTER, QUANTIZER, LlamaCpp
from megatune_engine.exporting.spec import ConversionSpec, Quantization
from megatune_engine.reports import Progress
from megatune_engine.spec import Lora, ModelSource
from megatune_engine.system import disk_space
from testkit.llama_cpp import llama_cpp_dir
from testkit.loaded_models import edit_json, ignore, load
from testkit.processes import program
from tests.engine.exporting.exports import run_conversion


def refusal(kind, cause, model, folder, adapter=None, **options):
    with pytest.raises(kind, match=cause) as raised:
        run_conversion(model, folder / "export", "gguf", adapter, **options)
    assert not list(folder.glob("export/*"))
    assert str(folder) not in str(raised.value)
    return raised.value.param


def with_converter(folder, source="raise SystemExit('It must not run.')"):
    (folder / CONVERTER).write_text(source)
    return folder


def test_an_unknown_architecture_is_named_and_the_converters_output_is_the_log(
    tiny_model_folder, tmp_path, capsys
):
    model = shutil.copytree(tiny_model_folder, tmp_path / "model")
    edit_json(model / "config.json", architectures=["NovelForCausalLM"])
    cause = "does not know this architecture.*NovelForCausalLM"
    assert refusal(ModelError, cause, model, tmp_path, llama_cpp_dir=llama_cpp_dir()) == "format"
    assert "Loading model" in capsys.readouterr().out


def test_an_unknown_tokenizer_is_found_before_a_large_merge(tiny_model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "_TRIAL_FROM_BYTES", 0)
    adapter, reports = load(tiny_model_folder, lora=Lora()).save(tmp_path / "adapter"), []
    source = ModelSource(location=str(tiny_model_folder), adapter=adapter)
    spec = ConversionSpec(model=source, format="gguf", llama_cpp_dir=llama_cpp_dir())
    with pytest.raises(ModelError, match=r"does not know this tokenizer.*not recognized"):
        convert(spec, folder=tmp_path / "export", report=reports.append)
    assert not any(isinstance(report, Progress) and report.done for report in reports)


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("import a_package_of_its_own", ConfigError, "lacks a Python package.*a_package_of_its_own"),
        ("open('/dev/full', 'wb', 0).write(b'x')", CapacityError, "disk filled up"),
        ("import sys; open(sys.argv[3])", ModelError, "could not convert.*directory: 'model-Q8_0.gguf'"),
        (
            "import os; raise SystemExit(os.environ['HF_HUB_OFFLINE'] + ' is offline')",
            ModelError,
            "1 is offline",
        ),
    ],
)
def test_the_cause_of_a_converters_failure_is_given(tiny_model_folder, tmp_path, source, kind, cause):
    folder = with_converter(tmp_path, source)
    assert refusal(kind, cause, tiny_model_folder, tmp_path, llama_cpp_dir=folder) == "format"


def test_a_signal_to_the_converter_is_not_blamed_on_the_model(tiny_model_folder, tmp_path):
    folder = with_converter(tmp_path, "import os; os.kill(os.getpid(), 9)")
    with pytest.raises(CalledProcessError, match="SIGKILL"):
        run_conversion(tiny_model_folder, tmp_path / "export", "gguf", None, llama_cpp_dir=folder)


def test_the_cause_of_the_quantizers_failure_is_given(tmp_path):
    (tmp_path / "in.gguf").write_text("not a GGUF file")
    with pytest.raises(ModelError, match=r"failed to quantize: .* from in\.gguf") as raised:
        LlamaCpp.find(llama_cpp_dir(), ignore).quantize(
            tmp_path / "in.gguf", tmp_path / "out.gguf", "q4_0", {}
        )
    assert raised.value.param == "quantization"


def test_the_quantizer_knows_every_type():
    usage = subprocess.run([program(QUANTIZER), "--help"], capture_output=True, text=True).stdout
    assert {name.upper() for name in get_args(Quantization)} <= set(usage.split())


def test_a_missing_converter_names_the_setting(tiny_model_folder, tmp_path):
    refusal(ConfigError, "MEGATUNE_LLAMA_CPP_DIR is not set", tiny_model_folder, tmp_path)
    cause = "MEGATUNE_LLAMA_CPP_DIR has no such file"
    assert refusal(ConfigError, cause, tiny_model_folder, tmp_path, llama_cpp_dir=tmp_path) == "format"


def test_a_missing_quantizer_is_found_before_the_work(tiny_model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    options = {"llama_cpp_dir": with_converter(tmp_path), "quantization": "q4_k_m"}
    assert (
        refusal(ConfigError, "llama-quantize.*q8_0", tiny_model_folder, tmp_path, **options) == "quantization"
    )
    model = shutil.copytree(tiny_model_folder, tmp_path / "model")
    edit_json(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert refusal(ConfigError, "stop tokens needs", model, tmp_path, llama_cpp_dir=tmp_path) == "format"


def test_a_quantizer_that_was_built_in_the_folder_comes_before_the_paths(tmp_path):
    (built := tmp_path / "build/bin" / QUANTIZER).parent.mkdir(parents=True)
    built.symlink_to(program(QUANTIZER))
    assert LlamaCpp.find(with_converter(tmp_path), ignore).quantizer == str(built)


@pytest.mark.parametrize("lora", [None, Lora()])
def test_a_reward_model_is_refused(tiny_model_folder, tmp_path, lora):
    saved = load(tiny_model_folder, lora=lora, scalar_head=True).save(tmp_path / "step")
    model, adapter = (tiny_model_folder, saved) if lora else (saved, None)
    assert refusal(ConfigError, "reward model", model, tmp_path, adapter) == "format"


@pytest.mark.parametrize(
    ("module", "name", "cause"), [(disk_space, "free_bytes", "disk"), (capacity, "free_host_bytes", "RAM")]
)
def test_too_little_room_is_found_before_the_work(
    tiny_model_folder, tmp_path, monkeypatch, module, name, cause
):
    monkeypatch.setattr(module, name, lambda *_: 1000)
    refusal(CapacityError, cause, tiny_model_folder, tmp_path, llama_cpp_dir=with_converter(tmp_path))
