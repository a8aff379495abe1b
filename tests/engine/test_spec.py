import dataclasses
import math
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from megatune_engine.errors import ConfigError
from megatune_engine.spec import DataFile, Hyperparameters, JobSpec, Method, ModelSource


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("learning_rate", math.nan),
        ("weight_decay", math.inf),
        ("lr_schedule", "step"),
        ("top_p", 0),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"{name} must be") as refusal:
        Hyperparameters(**{name: value})
    assert refusal.value.param == name


def test_the_released_methods_and_their_hyperparameters_are_there():
    assert {"supervised", "dpo", "reinforcement", "reward_model"} <= set(get_args(Method))
    types = {field.name: field.type for field in dataclasses.fields(Hyperparameters)}
    assert {types[name] for name in ("beta", "temperature", "top_p")} == {float | None}
    assert {types[name] for name in ("group_size", "max_new_tokens")} == {int | None}


@pytest.mark.parametrize(
    ("method", "asked", "refusal"),
    [
        ("supervised", {"beta": 0.1}, "beta applies to dpo, kto and reinforcement, not to supervised."),
        ("dpo", {"beta": 0}, "beta must be above 0, not 0."),
        ("dpo", {"beta": -1}, "beta must be 0 or more, not -1."),
        ("reinforcement", {"beta": 0}, "A reinforcement job needs a grader, and no other job takes one."),
        ("ppo", {}, "method must be one of supervised, distillation, dpo, .*not 'ppo'."),
    ],
)
def test_a_job_is_held_to_its_methods_description(method, asked, refusal):
    inputs = {"model": ModelSource(location="tiny"), "training_file": DataFile(Path("rows"), "rows")}
    with pytest.raises(ConfigError, match=refusal):
        JobSpec(**inputs, method=method, hyperparameters=Hyperparameters(**asked))


def test_the_methods_are_known_without_torch():
    script = "import sys, megatune_engine.spec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
