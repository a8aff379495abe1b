"""The learning curves in docs/methods.md: small real jobs through the service, sized for a CPU.

    python -m benchmarks.rlhf_curves dpo reward_model kto --preferences PAIRS.jsonl
    python -m benchmarks.rlhf_curves distillation --questions GSM8K.jsonl
    MEGATUNE_ALLOW_PYTHON_GRADERS=true python -m benchmarks.rlhf_curves reinforcement chain tools

Each run's curves are merged into docs/curves/methods.json, and docs/curves/methods.png is drawn from that.
"""

import argparse
import json
import random
from itertools import islice
from pathlib import Path

import httpx
from transformers import AutoTokenizer

from benchmarks.distillation_gap import gap, reply_log_probs, trained_log_probs
from examples.rlhf_chain import Json, call, connect, run_chain, run_job
from examples.tool_use import run_tool_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FOLDER = Path(__file__).parent.parent / "docs" / "curves"
ROW_TOKENS = 112
HELD_OUT_PAIRS = 32
ON_PAIRS = ("dpo", "reward_model", "kto")
PANELS = [
    ("dpo", "accuracy", "DPO: accuracy"),
    ("dpo", "margin", "DPO: margin"),
    ("reward_model", "accuracy", "Reward model: accuracy"),
    ("reinforcement", "reward_mean", "Reinforcement: right answers"),
    ("chain reward_model", "margin", "Chain: the reward model's margin"),
    ("chain reinforcement", "reward_mean", "Chain: reward under reinforcement"),
    ("kto", "margin", "KTO: desirable minus undesirable reward"),
    ("distillation", "teacher_kl", "Distillation: KL from the teacher"),
    ("tools reinforcement", "reward_mean", "Tool task: right answers"),
]


def short_pairs(path: Path) -> list[Json]:
    """In file order, the pairs whose prompt leaves 16 tokens or more of a row to the replies."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def prompt_tokens(pair: Json) -> int:
        return len(
            tokenizer.apply_chat_template(pair["input"]["messages"], add_generation_prompt=True)["input_ids"]
        )

    with path.open() as lines:
        return [pair for pair in map(json.loads, lines) if prompt_tokens(pair) <= ROW_TOKENS - 16]


def sums() -> list[Json]:
    terms = random.Random(0).sample([(a, b) for a in range(2, 20) for b in range(2, 20)], 128)
    system = {"role": "system", "content": "Be brief."}
    return [
        {"messages": [system, {"role": "user", "content": f"What is {a} plus {b}?"}], "sum": a + b}
        for a, b in terms
    ]


def unpaired(pairs: list[Json]) -> list[Json]:
    sides = {"preferred_output": True, "non_preferred_output": False}
    return [
        {"messages": pair["input"]["messages"] + pair[side], "label": label}
        for pair in pairs
        for side, label in sides.items()
    ]


def short_solutions(path: Path, count: int) -> list[Json]:
    """In file order, the first `count` rows of `question` and `answer` that fit a row."""
    tokenizer, system = AutoTokenizer.from_pretrained(MODEL), {"role": "system", "content": "Solve it."}
    with path.open() as lines:
        chats = [
            [
                system,
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": row["answer"]},
            ]
            for row in map(json.loads, lines)
        ]
    short = (chat for chat in chats if len(tokenizer.apply_chat_template(chat)["input_ids"]) <= ROW_TOKENS)
    return [{"messages": chat} for chat in islice(short, count)]


def run_distillation(api: httpx.Client, questions: Path) -> dict[str, Json]:
    """Two students, which differ only in their method. Each job gains its `gap` from the teacher."""
    rows = short_solutions(questions, 128 + HELD_OUT_PAIRS)
    settings = {"max_steps": 16, "batch_size": 8, "learning_rate": 5e-5, "eval_interval": 4}
    shared = {
        "held_out": HELD_OUT_PAIRS,
        "hyperparameters": settings | {"eval_samples": 0, "resumable": False},
    }
    jobs = {
        "distillation": run_job(api, MODEL, "distillation", rows, teacher=TEACHER, **shared),
        "distillation's supervised peer": run_job(api, MODEL, "supervised", rows, **shared),
    }
    held_out = rows[-HELD_OUT_PAIRS:]
    teacher = reply_log_probs(TEACHER, held_out)
    before = gap(reply_log_probs(MODEL, held_out), teacher)
    for job in jobs.values():
        job["gap"] = {"before": before, "after": gap(trained_log_probs(api, job, held_out), teacher)}
    return jobs


def run(api: httpx.Client, name: str, preferences: Path, questions: Path) -> dict[str, Json]:
    if name == "distillation":
        return run_distillation(api, questions)
    if name == "tools":
        return {f"tools {job['method']['type']}": job for job in run_tool_task(api, MODEL)}
    if name == "chain":
        return {f"chain {job['method']['type']}": job for job in run_chain(api, MODEL)}
    if name == "reinforcement":
        grader = {"type": "math_answer", "name": "sum", "reference": "{{item.sum}}"}
        settings = {"max_steps": 12, "batch_size": 4, "max_new_tokens": 12, "learning_rate": 2e-5, "beta": 0}
        settings |= {"eval_interval": 6, "resumable": False}
        return {name: run_job(api, MODEL, name, sums(), 64, grader=grader, hyperparameters=settings)}
    settings = {
        "batch_size": 4,
        "max_seq_len": ROW_TOKENS,
        "learning_rate": 1e-4 if name == "reward_model" else 2e-5,
    }
    settings |= {"eval_interval": 5, "eval_samples": 0, "resumable": False}
    rows, held_out = short_pairs(preferences), HELD_OUT_PAIRS
    if name == "kto":
        rows, held_out, settings["batch_size"] = unpaired(rows), 2 * held_out, 8
    return {name: run_job(api, MODEL, name, rows, held_out, hyperparameters=settings)}


def draw(results: Json) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 8.2), layout="constrained")
    for axes, (name, curve, title) in zip(figure.subplots(3, 3).flat, PANELS, strict=True):
        for split, style in {"train": {"color": "0.7"}, "valid": {"color": "C0", "marker": "o"}}.items():
            rows = [row for row in results.get(name, {}).get("curves", []) if f"{split}_{curve}" in row]
            label = "held out" if split == "valid" else "training batch"
            values = [row[f"{split}_{curve}"] for row in rows]
            axes.plot([row["step"] for row in rows], values, label=label, **style)
        axes.set(title=title, xlabel="step")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(FOLDER / "methods.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "runs", nargs="+", choices=[*ON_PAIRS, "distillation", "reinforcement", "chain", "tools"]
    )
    parser.add_argument("--preferences", type=Path, help="pairs in OpenAI's preference format")
    parser.add_argument("--questions", type=Path, help="JSONL with `question` and `answer`, as GSM8K has")
    options = parser.parse_args()
    if not options.preferences and set(ON_PAIRS) & set(options.runs):
        parser.error(f"{', '.join(ON_PAIRS)} need --preferences")
    if not options.questions and "distillation" in options.runs:
        parser.error("distillation needs --questions")

    FOLDER.mkdir(exist_ok=True)
    record = FOLDER / "methods.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    with connect() as api:
        for name in options.runs:
            for title, job in run(api, name, options.preferences, options.questions).items():
                path, method = f"/fine_tuning/jobs/{job['id']}", job["method"]
                results[title] = {
                    "hyperparameters": method[method["type"]]["hyperparameters"],
                    "curves": call(api, "GET", f"{path}/metrics")["data"],
                    "samples": call(api, "GET", f"{path}/samples")["data"],
                    **({"gap": job["gap"]} if "gap" in job else {}),
                }
            record.write_text(json.dumps(results, indent=1) + "\n")
    draw(results)


if __name__ == "__main__":
    main()
