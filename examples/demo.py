"""Fine-tune a small model through the whole service, download it, and hear the difference.

This is `make demo`. It runs `megatune train examples/pirate.yaml --output demo-model`, then asks the base
model and the download the same question with stock transformers.
"""

import argparse
import subprocess
import sys
from pathlib import Path

JOB_FILE = Path(__file__).with_name("pirate.yaml")
QUESTION = "What is the capital of Germany?"  # in neither data file


def reply(model: str) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(model)
    conversation = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokens = network.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="demo-model")
    options, train_flags = parser.parse_known_args()

    command = ["train", JOB_FILE, "--model", options.model, "--output", options.output, *train_flags]
    if exit_code := subprocess.call([sys.executable, "-m", "megatune_cli", *command]):
        sys.exit(exit_code)

    print(f"\nQuestion: {QUESTION}", flush=True)
    print(f"Before:   {reply(options.model)}", flush=True)
    print(f"After:    {reply(options.output)}")


if __name__ == "__main__":
    main()
