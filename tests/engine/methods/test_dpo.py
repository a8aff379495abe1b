import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from megatune_engine.data.examples import Row
from megatune_engine.errors import ConfigError
from megatune_engine.methods.dpo import dpo_objective
from megatune_engine.planning.hyperparameters import resolve
from megatune_engine.reports import Message, Saved
from megatune_engine.spec import Hyperparameters, Lora, ModelSource
from megatune_engine.training.prepare import prepare_job
from megatune_engine.training.sizing import Sizing
from testkit.plain_pytorch import assert_same_gradients, engine_for, random_rows
from testkit.tiny_models import tiny_model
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


@pytest.mark.parametrize(
    ("our_loss", "their_loss", "curves"),
    [
        ({}, {}, TRL_NAMES),
        # TRL logs IPO's rewards as sums, though its loss, like ours, takes them a token.
        (
            {"loss": "ipo", "sft_weight": 0.5},
            {"loss_type": ["ipo", "sft"], "loss_weights": [1, 0.5]},
            {"train_loss": "loss", "grad_norm": "grad_norm"},
        ),
    ],
    ids=["sigmoid", "ipo"],
)
def test_curves_and_weights_match_trl_on_the_same_token_ids(
    our_loss, their_loss, curves, tiny_model_folder, tmp_path
):
    import datasets
    import trl

    settings = {"learning_rate": 1e-3, "max_steps": 4, "beta": 0.2}
    spec = spec_for(
        "dpo",
        tiny_model_folder,
        tmp_path,
        batch_size=len(WORDS),
        lr_schedule="constant",
        **settings,
        **our_loss,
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
        **their_loss,
    )
    theirs = OnTokenIds(str(tiny_model_folder), args=config, train_dataset=datasets.Dataset.from_list(pairs))
    theirs.train()

    for row in theirs.state.log_history[:4]:
        for name, trl_name in curves.items():
            if (name, row["step"]) != (
                "train_accuracy",
                1,
            ):  # every pair ties there, which TRL counts as wrong
                assert ours.curve(name)[row["step"]] == pytest.approx(row[trl_name], rel=1e-4, abs=1e-5), name
    for name, weight in ours.weights().items():
        assert (weight - theirs.model.get_parameter(name)).abs().mean() < 1e-6, name


def trl_loss(loss, model, rows):
    """With its curves. These two trainers tokenize as they are built, so they get only what their losses read."""
    from trl.experimental import cpo, orpo

    trainer = object.__new__({"simpo": cpo.CPOTrainer, "orpo": orpo.ORPOTrainer}[loss])
    trainer.accelerator = SimpleNamespace(device="cpu", gather_for_metrics=lambda values: values)
    vars(trainer).update(is_encoder_decoder=False, aux_loss_enabled=False, padding_value=0, pad_token_id=0)
    vars(trainer).update(loss_type=loss, beta=1.5, simpo_gamma=0.7, cpo_alpha=0.4, alpha=0, label_smoothing=0)
    batch = {}
    for side, members in (("chosen", rows[0::2]), ("rejected", rows[1::2])):
        tokens = pad_sequence([torch.tensor(row.tokens).long() for row in members], batch_first=True)
        trained = pad_sequence([torch.tensor(row.trained) for row in members], batch_first=True)
        batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"] = tokens, (tokens > 0).long()
        batch[f"{side}_labels"] = tokens.where(trained, -100)
    return trainer.get_batch_loss_metrics(model, batch)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize(
    ("loss", "settings", "wrong"),
    [("simpo", {"margin": 0.7, "sft_weight": 0.4}, {"margin": 0}), ("orpo", {}, {"sft_weight": 0.1})],
    ids=["simpo", "orpo"],
)
def test_the_losses_with_no_reference_match_trl_on_the_same_token_ids(loss, settings, wrong):
    model, rows = tiny_model(), random_rows([17, 5, 9, 22])
    if loss == "orpo":  # TRL's supervised term takes in the prompt, so here a prompt is one token
        rows = [Row(row.tokens, torch.arange(len(row)).numpy() > 0) for row in rows]
    expected, curves = trl_loss(loss, model, rows)
    expected.backward()
    with engine_for(model) as engine:
        objective = dpo_objective(rows, None, 1.5, loss=loss, **settings)
        result = engine.step(rows, objective, learning_rate=0)
        assert result.loss == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(engine, model)
        for name, value in objective.metrics(result.scores).items():
            assert value == pytest.approx(curves[TRL_NAMES[name]], rel=1e-4, abs=1e-5), name

        engine.step(rows, dpo_objective(rows, None, 1.5, loss=loss, **settings | wrong), learning_rate=0)
        with pytest.raises(AssertionError, match="is off by"):
            assert_same_gradients(engine, model)


@pytest.mark.parametrize(("loss", "lora"), [("simpo", Lora(rank=2)), ("orpo", None)], ids=["simpo", "orpo"])
def test_a_loss_with_no_reference_scores_none_and_resumes_bit_for_bit(
    loss, lora, tiny_model_folder, tmp_path
):
    spec = spec_for("dpo", tiny_model_folder, tmp_path, loss=loss, lora=lora, checkpoint_interval=2)
    job = run_job(spec, tmp_path / "unbroken")
    halfway = job.of(Saved)[0].folder
    assert not any("reference" in message.text for message in job.of(Message))
    assert not list(halfway.rglob("reference*"))
    assert job.curve("valid_margin")[3] > job.curve("valid_margin")[0]

    resumed = run_job(spec, tmp_path / "resumed", resume_from=halfway)
    assert resumed.curve("valid_loss")[3] == job.curve("valid_loss")[3]
    torch.testing.assert_close(resumed.weights(), job.weights(), rtol=0, atol=0)


def test_the_planner_counts_a_reference_pass_only_where_there_is_one(tiny_model_folder, tmp_path):
    def is_scored(loss):
        spec = spec_for("dpo", tiny_model_folder, tmp_path, validate=False, loss=loss)
        return (
            Sizing.of_job(prepare_job(spec, torch.float32, tmp_path, lambda _: None)).workload.scored_tokens
            > 0
        )

    assert (is_scored("ipo"), is_scored("simpo")) == (True, False)


@pytest.mark.parametrize(
    ("asked", "own"),
    [
        ({}, {"loss": "sigmoid", "beta": 0.1}),
        ({"loss": "orpo"}, {"loss": "orpo", "beta": 0.1}),
        ({"loss": "simpo"}, {"loss": "simpo", "beta": 2, "margin": 1}),
        ({"loss": "simpo", "beta": 0.1, "margin": 0}, {"loss": "simpo", "beta": 0.1, "margin": 0}),
    ],
)
def test_each_loss_has_its_own_defaults(asked, own):
    resolved = resolve(Hyperparameters(**asked), "dpo", examples=10, parameters=1)
    assert resolved.own == own | {"sft_weight": 0}
    resolved.as_hyperparameters().check_for("dpo")  # as a resumed job asks for them


@pytest.mark.parametrize("loss", [None, "sigmoid", "ipo", "orpo"])
def test_a_margin_is_refused_with_any_loss_but_simpo(loss):
    with pytest.raises(ConfigError, match="margin applies only with loss simpo") as raised:
        Hyperparameters(loss=loss, margin=0.0).check_for("dpo")
    assert raised.value.param == "margin"
