"""The learning curves in docs/methods.md: small real jobs through the service, sized for a CPU.

    python -m benchmarks.rlhf_curves dpo reward_model reinforcement chain --preferences PAIRS.jsonl

Each run's curves are merged into docs/curves/methods.json, and docs/curves/methods.png is drawn from that.
"""

import argparse
import json
import random
from pathlib import Path

import httpx

from examples.rlhf_chain import Json, call, connect, run_chain, run_job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent.parent / "docs" / "curves"
ROW_TOKENS = 112
HELD_OUT_PAIRS = 32
PANELS = [
    ("dpo", "accuracy", "DPO: accuracy"),
    ("dpo", "margin", "DPO: margin"),
    ("reward_model", "accuracy", "Reward model: accuracy"),
    ("reinforcement", "reward_mean", "Reinforcement: right answers"),
    ("chain reward_model", "margin", "Chain: the reward model's margin"),
    ("chain reinforcement", "reward_mean", "Chain: reward under reinforcement"),
]


def short_pairs(path: Path) -> list[Json]:
    """In file order, the pairs whose prompt leaves 16 tokens or more of a row to the replies."""
    from transformers import AutoTokenizer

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


def run(api: httpx.Client, name: str, preferences: Path) -> dict[str, Json]:
    if name == "chain":
        return {f"chain {job['method']['type']}": job for job in run_chain(api, MODEL)}
    if name == "reinforcement":
        grader = {"type": "math_answer", "name": "sum", "reference": "{{item.sum}}"}
        settings = {"max_steps": 12, "batch_size": 4, "max_new_tokens": 12, "learning_rate": 2e-5, "beta": 0}
        settings |= {"eval_interval": 6, "resumable": False}
        return {name: run_job(api, MODEL, name, sums(), 64, grader=grader, hyperparameters=settings)}
    settings = {"batch_size": 4, "max_seq_len": ROW_TOKENS, "learning_rate": 2e-5 if name == "dpo" else 1e-4}
    settings |= {"eval_interval": 5, "eval_samples": 0, "resumable": False}
    return {
        name: run_job(api, MODEL, name, short_pairs(preferences), HELD_OUT_PAIRS, hyperparameters=settings)
    }


def draw(results: Json) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.6), layout="constrained")
    for axes, (name, curve, title) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
        for split, style in {"train": {"color": "0.7"}, "valid": {"color": "C0", "marker": "o"}}.items():
            rows = [row for row in results.get(name, {}).get("curves", []) if f"{split}_{curve}" in row]
            label = "held out" if split == "valid" else "training batch"
            axes.plot(
                [row["step"] for row in rows], [row[f"{split}_{curve}"] for row in rows], label=label, **style
            )
        axes.set(title=title, xlabel="step")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(FOLDER / "methods.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", nargs="+", choices=["dpo", "reward_model", "reinforcement", "chain"])
    parser.add_argument("--preferences", type=Path, help="pairs in OpenAI's preference format")
    options = parser.parse_args()
    if not options.preferences and {"dpo", "reward_model"} & set(options.runs):
        parser.error("dpo and reward_model need --preferences")

    FOLDER.mkdir(exist_ok=True)
    record = FOLDER / "methods.json"
    results = json.loads(record.read_text()) if record.exists() else {}
    with connect() as api:
        for name in options.runs:
            for title, job in run(api, name, options.preferences).items():
                path, method = f"/fine_tuning/jobs/{job['id']}", job["method"]
                results[title] = {
                    "hyperparameters": method[method["type"]]["hyperparameters"],
                    "curves": call(api, "GET", f"{path}/metrics")["data"],
                    "samples": call(api, "GET", f"{path}/samples")["data"],
                }
            record.write_text(json.dumps(results, indent=1) + "\n")
    draw(results)


if __name__ == "__main__":
    main()
