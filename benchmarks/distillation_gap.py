"""How far a student is from its teacher, measured with transformers alone and over the whole vocabulary."""

import tempfile
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.rlhf_chain import Json, call


def reply_log_probs(model: str, conversations: list[Json]) -> torch.Tensor:
    """A row for each token of each last reply, with its end token."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    network, found = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    for conversation in conversations:
        *question, reply = conversation["messages"]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        tokens = prompt + tokenizer.encode(reply["content"], add_special_tokens=False)
        with torch.no_grad():
            found.append(network(torch.tensor([tokens])).logits[0, len(prompt) - 1 :].log_softmax(-1))
    return torch.cat(found)


def trained_log_probs(api: httpx.Client, job: Json, conversations: list[Json]) -> torch.Tensor:
    checkpoint = call(api, "GET", f"/fine_tuning/jobs/{job['id']}/checkpoints")["data"][0]
    path = f"/fine_tuning/checkpoints/{checkpoint['id']}/files"
    with tempfile.TemporaryDirectory() as folder:
        for file in call(api, "GET", path)["data"]:
            Path(folder, file["name"]).write_bytes(
                api.get(f"{path}/{file['name']}").raise_for_status().content
            )
        return reply_log_probs(folder, conversations)


def gap(student: torch.Tensor, teacher: torch.Tensor) -> dict[str, float]:
    return {
        "kl": (teacher.exp() * (teacher - student)).sum(-1).mean().item(),
        "same_first_choice": (teacher.argmax(-1) == student.argmax(-1)).double().mean().item(),
    }
