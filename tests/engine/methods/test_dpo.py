import math

import pytest
import torch

from megatune_engine.spec import Lora, ModelSource
from megatune_engine.training.prepare import prepare_job
from tests.engine.jobs import run_job
from tests.engine.methods.jobs import (
    WORDS,
    model_of,
    run_method,
    samples_of,
    spec_for,
)

TRL_NAMES = {
    "train_loss": "loss",
    "grad_norm": "grad_norm",
    "train_margin": "rewards/margins",
    "train_reward_chosen": "rewards/chosen",
    "train_reward_rejected": "rewards/rejected",
    "train_accuracy": "rewards/accuracies",
}


def test_it_starts_at_ln_2_and_learns_the_preference(tiny_model_folder, tmp_path):
    job = run_method("dpo", tiny_model_folder, tmp_path, max_steps=2, eval_samples=2)
    assert job.curve("train_loss")[1] == job.curve("valid_loss")[0] == pytest.approx(math.log(2), abs=1e-12)
    assert job.curve("valid_accuracy") == {0: 0.5, 2: 1}
    assert job.curve("valid_margin")[2] > job.curve("valid_margin")[0] == 0
    assert [sample.prompt for sample in samples_of(job)[0]] == [
        "user\ntea\nassistant",
        "user\nrain\nassistant",
    ]
    assert samples_of(job)[2] != samples_of(job)[0]


@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["merged", "continued"])
def test_the_reference_includes_an_earlier_adapter(lora, tiny_model_folder, tmp_path):
    earlier = run_method(
        "supervised", tiny_model_folder, tmp_path / "a", lora=Lora(rank=2), learning_rate=0.05
    )
    source = ModelSource(location=str(tiny_model_folder), adapter=model_of(earlier))
    losses = run_method("dpo", source, tmp_path / "b", lora=lora, validate=False, learning_rate=1e-12).curve(
        "train_loss"
    )
    assert list(losses.values()) == pytest.approx([math.log(2)] * 3, abs=1e-5)


def test_curves_and_weights_match_trl_on_the_same_token_ids(tiny_model_folder, tmp_path):
    import datasets
    import trl

    settings = {"learning_rate": 1e-3, "max_steps": 4, "beta": 0.2}
    spec = spec_for(
        "dpo", tiny_model_folder, tmp_path, batch_size=len(WORDS), lr_schedule="constant", **settings
    )
    ours = run_job(spec, tmp_path)

    pairs = []
    for example in prepare_job(spec, torch.float32, tmp_path, lambda report: None).training:
        chosen, rejected = (row.tokens[row.trained].tolist() for row in example.rows)
        prompt = example.rows[0].tokens[: example.rows[0].trained.argmax()].tolist()
        pairs.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})

    class OnTokenIds(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    config = trl.DPOConfig(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=len(WORDS),
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        **settings,
    )
    theirs = OnTokenIds(str(tiny_model_folder), args=config, train_dataset=datasets.Dataset.from_list(pairs))
    theirs.train()

    for row in theirs.state.log_history[:4]:
        for name, trl_name in TRL_NAMES.items():
            if (name, row["step"]) != (
                "train_accuracy",
                1,
            ):  # every pair ties there, which TRL counts as wrong
                assert ours.curve(name)[row["step"]] == pytest.approx(row[trl_name], rel=1e-4, abs=1e-5), name
    for name, weight in ours.weights().items():
        assert (weight - theirs.model.get_parameter(name)).abs().mean() < 1e-6, name
