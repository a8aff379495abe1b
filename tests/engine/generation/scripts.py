"""Tiny models that wear a real chat template, and whose replies a test dictates."""

import itertools

import torch

from megatune_engine.generation.sampling import Sampling
from megatune_engine.generation.scheduler import Scheduler
from testkit.tiny_models import tiny_model
from tests.engine.data.toy_tokenizers import byte_tokenizer, trl_template

HARMONY = "<|channel|>analysis<|message|>Look up.<|end|><|start|>assistant<|channel|>final<|message|>blue"


def save_model_wearing(folder, name, stops=("</s>",)):
    """`stops` are those of its generation config. Returns the tokenizer."""
    tokenizer = byte_tokenizer(trl_template(name))
    tokenizer.add_tokens(list(stops), special_tokens=True)
    model = tiny_model(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(stops))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def dictate(monkeypatch, tokenizer, text):
    """Every reply is `text`, and then dots without end."""
    tokens = itertools.chain(tokenizer.encode(text), itertools.repeat(tokenizer.convert_tokens_to_ids(".")))

    def pick(_, logits, draws):
        return torch.full([len(logits)], next(tokens)), torch.zeros(len(logits))

    monkeypatch.setattr(Sampling, "pick", pick)


def rig_draws(monkeypatch, script):
    """Each reply opens with the tokens `script(request)`, since its draws are chosen to land on them.

    So its log-probabilities are still the model's own. It holds at a temperature of 1.
    """
    extend = Scheduler._extend

    def rigged(self, replies, logits, draws):
        requests = {id(each.reply): each.request for each in self._running}
        probabilities = logits.double().softmax(-1)
        middles = probabilities.cumsum(-1) - probabilities / 2
        for row, reply in enumerate(replies):
            for token in script(requests[id(reply)])[len(reply.tokens) :][:1]:
                draws[row] = middles[row, token]
        extend(self, replies, logits, draws)

    monkeypatch.setattr(Scheduler, "_extend", rigged)
