"""The worker's inference process, with a model that repeats a message which begins with "Say "."""

import pytest
from transformers import AutoTokenizer

from megatune_engine.generation.chat import ChatModel
from megatune_worker import inference_process
from tests.engine.generation.scripts import dictate


def serve(worker, sources, *arguments):
    (source,) = sources.values()
    tokenizer, reply = AutoTokenizer.from_pretrained(source.location), ChatModel.reply

    def parrot(self, messages, **options):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if (content := messages[-1]["content"]).startswith("Say "):
                dictate(monkeypatch, tokenizer, content.removeprefix("Say ") + "<|im_end|>")
            yield from reply(self, messages, **options)

    ChatModel.reply = parrot
    inference_process.serve(worker, sources, *arguments)
