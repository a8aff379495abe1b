"""Small jobs of each method, run in this process."""

from megatune_engine.catalog import METHODS
from megatune_engine.reports import Samples
from megatune_engine.spec import Hyperparameters, JobSpec, ModelSource
from tests.engine.jobs import run_job, write_jsonl

WORDS = ["tea", "rain", "owls", "chess", "salt", "maps"]
# Partial credit, so that even a random model's replies differ in reward.
LIKENESS = {
    "type": "text_similarity",
    "input": "{{sample.output_text}}",
    "reference": "{{item.goal.text}}",
    "evaluation_metric": "fuzzy_match",
}


def said(role, content):
    return [{"role": role, "content": content}]


def rows_for(method):
    if METHODS[method].data == "demonstrations":
        return [{"messages": said("user", word) + said("assistant", f"Yes, {word}!")} for word in WORDS]
    if METHODS[method].data == "labelled":
        replies = [f"Yes, {word}!" if at % 2 else "No" + "." * at for at, word in enumerate(WORDS)]
        return [
            {"messages": said("user", word) + said("assistant", reply), "label": reply.startswith("Yes")}
            for word, reply in zip(WORDS, replies, strict=True)
        ]
    if METHODS[method].data == "prompts":
        return [{"messages": said("user", word), "goal": {"text": "abcdefghijklm"}} for word in WORDS]
    return [
        {
            "input": {"messages": said("user", word)},
            "preferred_output": said("assistant", f"Yes, {word}!"),
            "non_preferred_output": said("assistant", "No" + "." * number),
        }
        for number, word in enumerate(WORDS)
    ]


def spec_for(
    method, model, folder, *, rows=None, validate=True, grader=LIKENESS, grader_models=None, **settings
):
    folder.mkdir(exist_ok=True)
    file = write_jsonl(folder / "rows.jsonl", rows or rows_for(method))
    defaults = {"max_steps": 3, "batch_size": 2, "learning_rate": 1e-3, "eval_samples": 0}
    if method == "reinforcement":
        defaults |= {"group_size": 4, "max_new_tokens": 6, "eval_samples": 3}
    model = model if isinstance(model, ModelSource) else ModelSource(location=str(model))
    if METHODS[method].takes_teacher:  # the model teaches itself, so only this term moves it at first
        defaults |= {"sft_weight": 0.5}
    return JobSpec(
        model=model,
        teacher=model if METHODS[method].takes_teacher else None,
        training_file=file,
        validation_file=file if validate else None,
        method=method,
        hyperparameters=Hyperparameters(**defaults | settings),
        grader=grader if METHODS[method].takes_grader else None,
        grader_models=grader_models or {},
        allow_python_graders=True,
        seed=3,
    )


def run_method(method, model, folder, device="cpu", **settings):
    return run_job(spec_for(method, model, folder, **settings), folder, device=device)


def samples_of(run):
    return {report.step: report.samples for report in run.of(Samples)}


def model_of(run):
    return run.last_checkpoint / "model"
