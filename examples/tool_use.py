"""Reinforcement on a task that needs a tool: a shop's stock, which only the environment knows.

The data is made from model-written templates. Supervised training shows the form of a call, but only in one row of
three: the others guess. Reinforcement then rewards right answers, and no guess earns that.

It uses the service at MEGATUNE_URL with MEGATUNE_API_KEY, which must allow Python graders, or else starts one:

    MEGATUNE_ALLOW_PYTHON_GRADERS=true python -m examples.tool_use
"""

import random
from pathlib import Path

import httpx

from examples.rlhf_chain import THINGS, Json, call, connect, parse_options, run_job

ENVIRONMENT = Path(__file__).with_name("stock_environment.py")
GRADER = {"type": "math_answer", "name": "count", "reference": "{{item.count}}"}
QUESTIONS = ["How many of the {} are left?", "What is our stock of the {}?", "Count the {} for me."]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "stock",
            "parameters": {"type": "object", "properties": {"product": {"type": "string"}}},
        },
    }
]
# SmolLM2's own template has no tools. Leave this out for a model whose template has.
CHAT_TEMPLATE = """\
{% for tool in tools or [] %}<|im_start|>system
Tool: {{ tool.function.name }}({{ tool.function.parameters.properties | join(", ") }})<|im_end|>
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}\
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def make_prompt(draw: random.Random) -> Json:
    product = draw.choice(THINGS)
    stock = {thing: draw.randrange(100, 1000) for thing in THINGS}
    question = {"role": "user", "content": draw.choice(QUESTIONS).format(product)}
    return {
        "messages": [question],
        "tools": TOOLS,
        "stock": stock,
        "product": product,
        "count": stock[product],
    }


def make_conversation(prompt: Json, *, looks_it_up: bool) -> Json:
    function = {"name": "stock", "arguments": {"product": prompt["product"]}}
    lookup = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": str(prompt["count"])},
    ]
    answer = {"role": "assistant", "content": f"We have {prompt['count']}."}
    return {"messages": [*prompt["messages"], *(lookup if looks_it_up else []), answer], "tools": TOOLS}


def run_tool_task(api: httpx.Client, model: str, max_steps: int | None = None) -> list[Json]:
    draw = random.Random(0)
    conversations = [make_conversation(make_prompt(draw), looks_it_up=row % 3 == 0) for row in range(136)]
    prompts = [make_prompt(draw) for _ in range(96)]

    settings = {"max_steps": max_steps or 16, "batch_size": 8, "learning_rate": 3e-4, "eval_samples": 0}
    template = {"chat_template": CHAT_TEMPLATE}
    tuned = run_job(api, model, "supervised", conversations, 8, template, hyperparameters=settings)

    settings = {
        "max_steps": max_steps or 9,
        "batch_size": 4,
        "group_size": 4,
        "learning_rate": 1e-5,
        "beta": 0,
        "max_turns": 3,
        "max_new_tokens": 32,
        "max_seq_len": 512,
        "eval_interval": 3,
    }
    task = {"grader": GRADER, "environment": {"source": ENVIRONMENT.read_text()}, "hyperparameters": settings}
    return [tuned, run_job(api, tuned["fine_tuned_model"], "reinforcement", prompts, 48, **task)]


def main() -> None:
    options = parse_options(__doc__)
    with connect() as api:
        _, policy = run_tool_task(api, options.model, options.max_steps)
        path = f"/fine_tuning/jobs/{policy['id']}"
        for row in call(api, "GET", f"{path}/metrics")["data"]:
            if "valid_reward_mean" in row:
                right, calls = row["valid_reward_mean"], row["valid_tool_calls"]
                print(
                    f"Step {row['step']}: {right:.0%} right on held-out questions, with {calls:.2f} calls each"
                )
        sample = call(api, "GET", f"{path}/samples")["data"][-1]["samples"][0]
        print(f"\n{sample['prompt']}")
        for message in sample.get("messages", [{"role": "assistant", "content": sample["reply"]}]):
            calls = [
                "{name}({arguments})".format_map(each["function"]) for each in message.get("tool_calls", [])
            ]
            print(f"  {message['role']}: {message['content']}{' '.join(calls)}")


if __name__ == "__main__":
    main()
