import json
import re

import pytest
from transformers import AutoTokenizer, dynamic_module_utils

from megatune_engine.errors import ModelError
from megatune_engine.spec import Lora
from testkit.loaded_models import edit_json, load
from testkit.tiny_models import save_tiny_model

CODE = {
    "own_model.py": "from transformers import Qwen2ForCausalLM\n\nclass OwnModel(Qwen2ForCausalLM): ...\n",
    "own_tokenizer.py": "from .own_base import Base\n\nclass OwnTokenizer(Base): ...\n",
    "own_base.py": "from transformers import PreTrainedTokenizerFast as Base\n",
}
TOKENIZER_CLASSES = [None, "own_tokenizer.OwnTokenizer"]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A type that transformers has, in a repository that still brings its own code for it."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save_tiny_model(tmp_path / "source", "qwen2")
    for name, code in CODE.items():
        (folder / name).write_text(code)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own_model.OwnModel"})
    auto_map = {"AutoTokenizer": TOKENIZER_CLASSES}
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="OwnTokenizer")
    (folder / "preprocessor_config.json").write_text('{"auto_map": {"AutoProcessor": "absent.Processor"}}')
    return folder


def auto_maps(folder):
    configs = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    return {name: config["auto_map"] for name, config in configs.items() if "auto_map" in config}


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("auto_map", [{"AutoTokenizer": TOKENIZER_CLASSES}, TOKENIZER_CLASSES], ids=str)
def test_code_that_was_not_trusted_is_neither_exported_nor_named(tmp_path, source, lora, auto_map):
    edit_json(source / "tokenizer_config.json", auto_map=auto_map)
    exported = load(source, lora=lora).save(tmp_path / "step")
    assert auto_maps(exported) == {}
    assert not list(exported.glob("*.py"))
    assert "OwnTokenizer" not in (exported / "tokenizer_config.json").read_text()
    assert len(AutoTokenizer.from_pretrained(exported, trust_remote_code=True)) == 260


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
def test_trusted_code_is_exported_and_the_card_loads_it(tmp_path, source, monkeypatch, lora):
    exported = load(source, lora=lora, trust_remote_code=True, name=str(source)).save(tmp_path / "step")
    assert auto_maps(exported).keys() == {"tokenizer_config.json", *([] if lora else ["config.json"])}
    assert {path.name: path.read_text() for path in exported.glob("*.py")} == CODE

    monkeypatch.chdir(exported)
    (code,) = re.findall("```python(.*?)```", (exported / "README.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert type(names["tokenizer"]).__name__ == "OwnTokenizer"
    assert type(names["base" if lora else "model"]).__name__ == "OwnModel"


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
def test_the_card_asks_for_trust_where_only_the_tokenizer_has_code(tmp_path, source, monkeypatch, lora):
    edit_json(source / "config.json", auto_map={})
    exported = load(source, lora=lora, trust_remote_code=True, name=str(source)).save(tmp_path / "step")

    monkeypatch.chdir(exported)
    card = (exported / "README.md").read_text()
    (code,) = re.findall("```python(.*?)```", card, re.DOTALL)
    exec(code, names := {})
    assert type(names["tokenizer"]).__name__ == "OwnTokenizer"
    assert card.count("--trust-remote-code") == (2 if lora else 0)  # for each server


def test_a_tokenizer_that_needs_untrusted_code_is_refused_with_the_setting_that_allows_it(tmp_path):
    source = save_tiny_model(tmp_path / "source")
    auto_map = {"AutoTokenizer": TOKENIZER_CLASSES}
    edit_json(source / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="OwnTokenizer")
    with pytest.raises(ModelError, match=r"tokenizer of source .* MEGATUNE_TRUST_REMOTE_CODE"):
        load(source).files.load_tokenizer()


def test_code_in_another_repository_is_still_named(tmp_path, source):
    elsewhere = {"AutoModel": "org/code--model.Model"}
    edit_json(source / "config.json", auto_map=elsewhere | {"AutoModelForCausalLM": "own_model.OwnModel"})
    assert auto_maps(load(source).save(tmp_path / "step")) == {"config.json": elsewhere}
