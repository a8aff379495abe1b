"""With llama.cpp's real converter and programs. The converter takes seconds to start, so one export is shared."""

import subprocess

import pytest
from huggingface_hub import ModelCard

from megatune_engine.data.rendering.template import ChatTemplate, default_template
from megatune_engine.exporting import gguf
from megatune_engine.exporting.gguf_tokens import corrected_metadata
from megatune_engine.exporting.ollama import render_modelfile
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.models.hub import locate
from megatune_engine.reports import Progress, Saved
from megatune_engine.spec import Hyperparameters, JobSpec, Lora, ModelSource
from testkit.llama_cpp import chat, llama_cpp_dir, llama_server, save_convertible_model
from testkit.loaded_models import edit_json, ignore
from testkit.ollama import run_ollama
from testkit.tiny_models import CHAT_TEMPLATE, tiny_tokenizer
from tests.engine.exporting.exports import contents, run_conversion
from tests.engine.jobs import run_job, write_jsonl

# It writes no start token, though the tokenizer adds one, and llama.cpp does not know its end token.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}"
    "{{ '<|over|>' if message.role == 'assistant' else ';' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION, REPLY = "sky?", "blue<color>"


def exchange(question, reply):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base model, and an adapter that has a template and tokens of its own."""
    folder = tmp_path_factory.mktemp("trained")
    base = save_convertible_model(folder / "base")
    spec = JobSpec(
        model=ModelSource(location=str(base)),
        training_file=write_jsonl(folder / "train.jsonl", [exchange(QUESTION, REPLY)]),
        chat_template=TEMPLATE,
        new_tokens=("<|over|>", "<color>"),
        hyperparameters=Hyperparameters(max_steps=20, batch_size=1, learning_rate=3e-3, lora=Lora()),
    )
    return base, run_job(spec, folder / "job").last_checkpoint / "model"


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    (base, adapter), folder = trained, tmp_path_factory.mktemp("export")
    return run_conversion(base, folder, "gguf", adapter, quantization="q4_k_m", llama_cpp_dir=llama_cpp_dir())


@pytest.fixture(scope="module")
def model(exported):
    return exported.last_checkpoint / "model"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with run_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_the_export_is_one_file_with_a_modelfile_and_the_jobs_card(exported, model):
    (saved,) = exported.of(Saved)
    assert (saved.kind, saved.step, saved.final) == ("gguf", 0, True)
    names = ["Modelfile", "README.md", "SHA256SUMS", "model-Q4_K_M.gguf"]
    assert [file.name for file in saved.files] == sorted(contents(model)) == names
    assert subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=model).returncode == 0
    assert list(saved.folder.parent.iterdir()) == [saved.folder]
    card = ModelCard.load(model / "README.md")
    assert (card.data.library_name, card.data.tags) == ("gguf", ["megatune", "supervised", "gguf"])
    for text in (
        "# A fine-tune of base, as GGUF",
        "| Step | `20` |",
        "| train_loss |",
        "-m model-Q4_K_M.gguf",
    ):
        assert text in card.text
    assert any(report.phase == "converting" and report.total is None for report in exported.of(Progress))


def test_llama_cpp_gets_the_prompt_of_training_and_stops_on_its_end_token(trained, model, tmp_path):
    base, adapter = trained
    messages = exchange(QUESTION, REPLY)["messages"][:1]
    with llama_server(model / "model-Q4_K_M.gguf", tmp_path / "log") as server:
        assert chat(server, QUESTION) == (REPLY, "stop")
        text = server.post("/apply-template", json={"messages": messages}).json()["prompt"]
        tokens = server.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        size = server.get("/v1/models").json()["data"][0]["meta"]
    assert tokens == renderer_for(locate(ModelSource(location=str(base), adapter=adapter))).prompt(messages)
    assert 4.5 < 8 * size["size"] / size["n_params"] < 6  # bits a weight


def test_ollama_gives_the_learned_reply_and_stops(ollama, model):
    ollama.create(model / "Modelfile")
    assert ollama.chat(QUESTION) == (REPLY, "stop")


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE,
        default_template(with_bos=False),
        "{% if messages[0].role != 'system' %}Be kind.\n{% endif %}" + CHAT_TEMPLATE,
        CHAT_TEMPLATE.replace("<|im_start|>", """{{ '{{ .System }} \"\"\" \\\\n é🙂 %s \\r\\n# ' }}"""),
    ],
    ids=["ChatML", "the default", "a default system message", "text that means something to Ollama"],
)
def test_ollama_writes_the_prompts_that_the_chat_template_does(ollama, model, tmp_path, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    (tmp_path / "m.gguf").symlink_to(model / "model-Q4_K_M.gguf")
    modelfile = render_modelfile("m.gguf", ChatTemplate(tokenizer), "", [], ignore)
    (tmp_path / "Modelfile").write_text(modelfile, encoding="utf-8")
    ollama.create(tmp_path / "Modelfile")
    turns = [*exchange("a", "b")["messages"], *exchange("c", "d")["messages"]][:3]
    for messages in (turns[:1], turns, [{"role": "system", "content": "e"}, *turns]):
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ollama.prompt(messages) == expected


def test_a_template_that_numbers_its_turns_gets_a_warning_and_no_wrong_copy():
    tokenizer, reports = tiny_tokenizer(), []
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ message.role }}", "{{ loop.index }}")
    modelfile = render_modelfile("m.gguf", ChatTemplate(tokenizer), "", ["<|im_end|>"], reports.append)
    assert modelfile == 'FROM ./m.gguf\nPARAMETER stop "<|im_end|>"\n'
    assert [report.level for report in reports] == ["warn"]


@pytest.mark.parametrize(
    ("tokenizer", "stops", "expected"),
    [({}, 2, {}), ({}, [2, 1], {"eos_token_id": 2}), ({"add_eos_token": True}, 2, {"add_eos_token": False})],
)
def test_metadata_is_corrected_only_where_the_converter_would_be_wrong(tmp_path, tokenizer, stops, expected):
    edit_json(save_convertible_model(tmp_path) / "tokenizer_config.json", **tokenizer)
    edit_json(tmp_path / "generation_config.json", eos_token_id=stops)
    files = locate(ModelSource(location=str(tmp_path)))
    metadata = corrected_metadata(files, renderer_for(files))
    assert metadata == {f"tokenizer.ggml.{key}": value for key, value in expected.items()}


@pytest.mark.real_model
def test_llama_cpp_gives_a_real_fine_tunes_reply_and_stops(ollama, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "_TRIAL_FROM_BYTES", 0)
    name, question, reply = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Who are you?",
        "Captain Quill, at your service.",
    )
    spec = JobSpec(
        model=ModelSource(location=name),
        training_file=write_jsonl(tmp_path / "train.jsonl", [exchange(question, reply)]),
        hyperparameters=Hyperparameters(
            max_steps=8, batch_size=1, learning_rate=1e-3, lr_schedule="constant", lora=Lora()
        ),
    )
    adapter = run_job(spec, tmp_path / "job").last_checkpoint / "model"
    run = run_conversion(name, tmp_path / "export", "gguf", adapter, llama_cpp_dir=llama_cpp_dir())
    with llama_server(run.last_checkpoint / "model/model-Q8_0.gguf", tmp_path / "log") as server:
        assert chat(server, question) == (reply, "stop")
    ollama.create(run.last_checkpoint / "model/Modelfile")
    assert ollama.chat(question) == (reply, "stop")
