import dataclasses

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from megatune_engine.data.examples import Example, Row
from megatune_engine.methods.kto import Mismatched
from megatune_engine.reports import Message, Saved
from megatune_engine.training.prepare import prepare_job
from megatune_engine.training.preview import preview
from megatune_engine.training.sizing import Sizing
from testkit.plain_pytorch import plain_scores
from tests.engine.jobs import run_job, write_jsonl
from tests.engine.methods.jobs import WORDS, model_of, rows_for, run_method, spec_for

TRL_NAMES = {
    "train_loss": "loss",
    "grad_norm": "grad_norm",
    "train_kl": "kl",
    "train_margin": "rewards/margins",
    "train_reward_desirable": "rewards/chosen",
    "train_reward_undesirable": "rewards/rejected",
}
SETTINGS = {
    "learning_rate": 1e-3,
    "max_steps": 4,
    "beta": 0.2,
    "desirable_weight": 0.8,
    "undesirable_weight": 1.7,
}
# Mostly good, so that other rows' replies grow likelier and the reference point leaves 0. The last step is short.
ROWS = [
    {"prompt": word * times, "completion": f"Yes, {word}!" if good else "No" + "." * times, "label": good}
    for at, word in enumerate(WORDS[:5])
    for times, good in ((1, True), (2, at > 2), (3, True))
]


def prepared(spec, folder):
    return prepare_job(spec, torch.float32, folder, lambda report: None)


@pytest.fixture(scope="module")
def trained(tiny_model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kto")
    settings = SETTINGS | {"batch_size": 4, "lr_schedule": "constant", "checkpoint_interval": 3}
    spec = spec_for("kto", tiny_model_folder, folder, rows=ROWS, **settings)
    spec = dataclasses.replace(spec, validation_file=write_jsonl(folder / "valid.jsonl", ROWS[3:5]))
    return prepared(spec, folder), run_job(spec, folder)


def trl_trainer(job, model_folder, folder, shift):
    """Trained on the job's batches. TRL gives each prompt the reply before its own, which is a `shift` of 1."""
    import datasets
    import trl

    records = []
    for step in range(1, 5):
        batch = [job.training[index] for index in job.examples_at(step)]
        replies = [example.rows[0].tokens[example.rows[0].trained].tolist() for example in batch]
        for at, example in enumerate(batch):
            prompt = example.rows[0].tokens[: example.rows[0].trained.argmax()].tolist()
            ids = {
                "prompt_ids": prompt,
                "completion_ids": replies[at],
                "KL_completion_ids": replies[at - shift],
            }
            records.append(ids | {"label": example.desirable})

    class OnTokenIds(trl.KTOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    config = trl.KTOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        **SETTINGS,
    )
    trainer = OnTokenIds(str(model_folder), args=config, train_dataset=datasets.Dataset.from_list(records))
    trainer.train()
    return trainer


def test_curves_and_weights_match_trl_on_the_same_token_ids(trained, tiny_model_folder, tmp_path):
    job, ours = trained

    def distance(trainer):
        weights = ours.weights().items()
        return max((weight - trainer.model.get_parameter(name)).abs().mean() for name, weight in weights)

    theirs = trl_trainer(job, tiny_model_folder, tmp_path, shift=1)
    for name, trl_name in TRL_NAMES.items():
        logged = {row["step"]: row[trl_name] for row in theirs.state.log_history if trl_name in row}
        assert ours.curve(name) == pytest.approx(logged, rel=1e-3, abs=1e-5), name
    assert max(ours.curve("train_kl").values()) > 0
    assert distance(theirs) < 1e-6 < distance(trl_trainer(job, tiny_model_folder, tmp_path, shift=0))


def test_validation_is_the_papers_loss_with_a_reference_point_of_its_own(trained, tiny_model_folder):
    job, run = trained
    start, end = map(AutoModelForCausalLM.from_pretrained, (tiny_model_folder, model_of(run)))
    good, bad = (example.rows[0] for example in job.validation)

    def log_ratio(asked, answered):
        prompt, start_of_reply = asked.tokens[: asked.trained.argmax()], answered.trained.argmax()
        tokens = np.concatenate([prompt, answered.tokens[start_of_reply:]])
        rows = [Row(tokens, np.concatenate([np.zeros(len(prompt), bool), answered.trained[start_of_reply:]]))]
        return (plain_scores(end, rows).sum() - plain_scores(start, rows).sum()).detach()

    kl = (log_ratio(good, bad) + log_ratio(bad, good)) / 2
    rewards = 0.2 * log_ratio(good, good), 0.2 * log_ratio(bad, bad)
    values = 0.8 * torch.sigmoid(rewards[0] - 0.2 * kl), 1.7 * torch.sigmoid(0.2 * kl - rewards[1])
    expected = {
        "valid_loss": (0.8 + 1.7 - sum(values)) / 2,
        "valid_kl": kl,
        "valid_reward_desirable": rewards[0],
        "valid_reward_undesirable": rewards[1],
        "valid_margin": rewards[0] - rewards[1],
    }
    assert kl > 0
    assert expected["valid_margin"] > 0
    for name, value in expected.items():
        at_start = (0.8 + 1.7) / 4 if name == "valid_loss" else 0
        assert run.curve(name) == pytest.approx({0: at_start, 4: value.item()}, rel=1e-3), name


def test_a_resumed_job_takes_its_reference_from_the_checkpoint(trained, tmp_path):
    job, run = trained
    resumed = run_job(job.spec, tmp_path, resume_from=run.of(Saved)[0].folder)
    said = [
        sum("Scoring the rows" in message.text for message in each.of(Message)) for each in (run, resumed)
    ]
    assert said == [1, 0]
    assert resumed.curve("train_kl")[4] == run.curve("train_kl")[4] > 0


def test_bad_rows_alone_one_a_step_fall_and_keep_the_reference_point_at_zero(tiny_model_folder, tmp_path):
    rows = [row for row in rows_for("kto") if not row["label"]]
    run = run_method("kto", tiny_model_folder, tmp_path, rows=rows, batch_size=1, max_steps=4)
    assert run.curve("valid_reward_undesirable")[4] < 0
    assert set(run.curve("train_kl").values()) == {0}
    assert run.curve("train_margin") == run.curve("valid_reward_desirable") == {}
    assert any("Every training row is undesirable" in warning for warning in run.warnings)


def test_a_files_only_row_is_not_its_own_reference_point(tiny_model_folder, tmp_path):
    run = run_method("kto", tiny_model_folder, tmp_path, rows=ROWS[:1], max_steps=2)
    assert run.curve("train_loss")[2] < run.curve("train_loss")[1] == 0.5
    assert run.curve("valid_kl")[2] == 0


def test_each_prompt_gets_another_examples_reply_within_max_seq_len():
    def row(prompt, reply):
        return Row(np.array([*prompt, *reply], np.int32), np.arange(len(prompt) + len(reply)) >= len(prompt))

    examples = [
        Example((row([1, 1, 1], [10]),)),
        Example((row([2], [20, 21, 22]),)),
        Example((row([3], [30]), row([3, 30], [31]))),
        Example((row([4], [40]),)),
    ]
    mismatched = Mismatched(examples, [[1, 0, 2], [3]], max_seq_len=4)
    found = [[(each.tokens.tolist(), each.trained.sum()) for each in mismatched(at).rows] for at in range(4)]
    assert found == [
        [([1, 1, 1, 20], 1)],
        [([2, 30], 1), ([2, 31], 1)],
        [([3, 10], 1)],
        [([4, 30], 1), ([4, 31], 1)],
    ]


def test_the_planner_counts_the_mismatched_replies(trained):
    job, _ = trained
    workload = Sizing.of_job(job).workload
    validations, epoch = 2 * job.validation.summary.tokens, 4 * workload.mean_tokens
    assert (workload.scored_tokens, workload.scores_each_step) == (2 * (validations + epoch), True)


def test_the_preview_shows_each_label_and_advises_weights(tiny_model_folder, tmp_path):
    shown = preview(spec_for("kto", tiny_model_folder, tmp_path, rows=ROWS), folder=tmp_path)
    assert [sample["label"] for sample in shown["samples"]] == [True, False, True, True, False]
    assert any("set undesirable_weight between 3 and 4" in warning for warning in shown["warnings"])
