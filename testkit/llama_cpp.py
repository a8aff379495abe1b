"""llama.cpp's real converter and programs, and a tiny model that they accept."""

import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from testkit.processes import Process, free_ports, program, skip_outside_ci
from testkit.servers import answers

_CONVERTER_FOLDER = Path(sys.prefix) / "llama.cpp"


def llama_cpp_dir():
    """For MEGATUNE_LLAMA_CPP_DIR. Without the converter or the quantizer the test is skipped, except in CI."""
    if not (_CONVERTER_FOLDER / "convert_hf_to_gguf.py").is_file():
        skip_outside_ci("llama.cpp's converter is missing: run make install")
    program("llama-quantize")
    return _CONVERTER_FOLDER


def save_convertible_model(folder, **overrides):
    """A Llama with a SentencePiece tokenizer: the converter knows BPE tokenizers only by a list of real models.

    It has no chat template, so a job gives it the default one. Its rows are one block of the k-quants long.
    """
    from testkit.tokenizer_layouts import save_with_layout

    sizes = {
        "vocab_size": 300,
        "hidden_size": 256,
        "head_dim": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
    }
    return save_with_layout(folder, "sentencepiece", **sizes | overrides)


@contextmanager
def llama_server(gguf, log):
    """Gives an HTTP client of a `llama-server` that has loaded the file."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [program("llama-server"), "--model", gguf, "--host", "127.0.0.1", "--port", port, "--jinja"]
    command += ["--ctx-size", 512, "--threads", 1, "--parallel", 1, "--no-warmup", "--offline"]
    with (
        Process(command, log, lambda: answers(f"{url}/health")),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        yield client


def chat(server, prompt, max_tokens=40):
    """The greedy reply of a `llama_server`, and `stop` or `length`."""
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": max_tokens}
    (choice,) = server.post("/v1/chat/completions", json=request).raise_for_status().json()["choices"]
    return choice["message"]["content"], choice["finish_reason"]
