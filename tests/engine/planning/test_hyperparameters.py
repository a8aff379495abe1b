import pytest

from megatune_engine.planning.hyperparameters import resolve
from megatune_engine.spec import Hyperparameters, Lora


def resolved(method="supervised", examples=1000, parameters=7 * 10**9, **asked):
    return resolve(Hyperparameters(**asked), method, examples=examples, parameters=parameters)


def test_max_steps_overrides_epochs_either_way():
    assert resolved(batch_size=300, n_epochs=2).max_steps == 8
    assert resolved(batch_size=300, n_epochs=2, max_steps=3).n_epochs == 1
    assert resolved(batch_size=300, n_epochs=2, max_steps=9).n_epochs == 3


@pytest.mark.parametrize(("examples", "batch_size"), [(1, 1), (50, 4), (3000, 16), (10**6, 128)])
def test_the_automatic_batch_grows_with_the_data(examples, batch_size):
    assert resolved(examples=examples).batch_size == batch_size


def test_the_automatic_rate_follows_size_adapter_and_multiplier():
    assert resolved().learning_rate == 1e-5
    assert resolved(parameters=135 * 10**6).learning_rate == 7e-5
    assert resolved(lora=Lora()).learning_rate == 1e-4
    assert resolved(learning_rate_multiplier=2).learning_rate == 2e-5


@pytest.mark.parametrize(
    ("asked", "shares"),
    [
        ({"lr_schedule": "constant"}, [1, 1, 1, 1]),
        ({"lr_schedule": "constant", "warmup_ratio": 1.0}, [0.25, 0.5, 0.75, 1]),
        ({"lr_schedule": "linear", "warmup_ratio": 0.0}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine", "warmup_ratio": 0.5}, [0.5, 1, 1, 0.5]),
    ],
)
def test_no_step_of_a_schedule_is_wasted_on_a_rate_of_zero(asked, shares):
    schedule = resolved(max_steps=4, learning_rate=1.0, **asked)
    assert [schedule.learning_rate_at(step) for step in (1, 2, 3, 4)] == pytest.approx(shares)


@pytest.mark.parametrize("method", ["supervised", "dpo", "reinforcement", "reward_model"])
def test_asking_for_what_auto_became_changes_nothing(method):
    first = resolved(method)
    given = first.as_hyperparameters()
    given.check_for(method)
    assert resolve(given, method, examples=1000, parameters=1) == first
