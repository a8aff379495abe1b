import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_engine.graders import Grade
from megatune_engine.methods import reinforcement
from megatune_engine.methods.grpo import group_advantages
from megatune_engine.methods.rewards import group_rewards, with_ungraded_last
from tests.engine.methods.jobs import run_method, samples_of

UNGRADED = Grade(0.0, error="it failed")
REWARDS = st.integers(-9, 9).map(float)
GRADES = st.just(UNGRADED) | REWARDS.map(Grade) | REWARDS.map(lambda reward: partly(reward, "json"))


def partly(reward, *failed_parts):
    return Grade(reward, error="a part failed", failed_parts=failed_parts)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(GRADES, min_size=3, max_size=3), REWARDS)
def test_a_reply_that_could_not_be_graded_is_never_advantaged(others, reward):
    grades = with_ungraded_last([*others, Grade(reward)])
    (advantages,) = group_advantages(group_rewards(grades, 4))
    assert all(advantage <= 0 for grade, advantage in zip(grades, advantages, strict=True) if grade.error)


def test_rewards_are_left_alone_where_0_is_the_lowest():
    grades = with_ungraded_last([Grade(1.0), UNGRADED, Grade(0.5), Grade(0.25)])
    assert group_rewards(grades, 2).tolist() == [[1, 0], [0.5, 0.25]]


def test_a_part_that_fails_on_a_whole_group_leaves_the_other_parts_to_teach():
    grades = [partly(0.5, "json"), partly(0.25, "json"), partly(0.75, "json", "length"), partly(0.3, "json")]
    assert group_rewards(grades, 4).tolist() == [[0.5, 0.25, 0.25, 0.3]]


def test_a_job_with_negative_rewards_does_not_favour_a_failure(tiny_model_folder, tmp_path, monkeypatch):
    source = """
calls = 0
def grade(sample, item):
    global calls
    calls += 1
    return [-1, -3, None, -2][calls - 1]
"""
    advantages = []

    def spied(rewards, **options):
        advantages.append(group_advantages(rewards, **options))
        return advantages[-1]

    monkeypatch.setattr(reinforcement, "group_advantages", spied)
    grader = {"type": "python", "source": source}
    options = {"max_steps": 1, "batch_size": 1, "validate": False}
    run = run_method("reinforcement", tiny_model_folder, tmp_path, grader=grader, **options)
    assert [sample.reward for sample in samples_of(run)[1]] == [-1, -3, -3, -2]
    assert torch.sign(advantages[0]).tolist() == [[1, -1, -1, 1]]
    assert run.curve("train_reward_mean") == {1: -2.25}
