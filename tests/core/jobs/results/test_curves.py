import csv
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatune_core.db.tables import Job
from megatune_core.jobs.results import curves
from megatune_engine.reports import Metrics

maybe = st.none() | st.floats(0, 10)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(maybe, maybe, st.booleans()), min_size=2, max_size=80), st.integers(1, 60))
def test_thinning_gives_few_enough_steps_and_keeps_the_end(rows, max_points):
    points = [(3 * index, *row) for index, row in enumerate(rows)]
    steps = curves.thin(points, max_points)
    assert steps == sorted(set(steps))
    assert len(steps) <= max_points
    assert steps[-1] == points[-1][0]
    if max_points >= 3 and (losses := [point[1] for point in points if point[1] is not None]):
        assert max(losses) in [points[step // 3][1] for step in steps]


def add_job(db, reports):
    with db.write() as session:
        session.add(job := Job(id="j", project="p", recipe={}, name="n", request_digest="", status="running"))
        session.flush()
        for batch in reports:
            curves.record(session, job, batch)


def test_a_thinned_curve_keeps_spikes_validations_and_divergences(db):
    noise = random.Random(0)
    values = {
        step: {"train_loss": 1 + noise.random(), "grad_norm": noise.random()} for step in range(1, 3001)
    }
    values[777]["train_loss"] = 50.0
    values[1234]["grad_norm"] = 99.0
    values[2001]["valid_loss"] = 1.0
    values[2500]["train_loss"] = float("nan")
    add_job(db, [[Metrics(step, row, step) for step, row in values.items()]])
    with db.read() as session:
        rows = curves.read_thinned(session, "j", after=-1, before=None, max_points=50)
    assert 30 < len(rows) <= 50
    assert {1, 777, 1234, 2001, 2500, 3000} <= {row["step"] for row in rows}
    assert {"step": 777, **values[777]} in rows


@pytest.mark.parametrize("batch", [1, 100])
def test_a_spike_is_kept_beside_a_greater_one_outside_the_range_and_after_a_rewind(db, batch):
    def report(steps, spikes):
        reports = [Metrics(step, {"train_loss": spikes.get(step, 1 / step)}, step) for step in steps]
        with db.write() as session:
            for start in range(0, len(reports), batch):
                curves.record(session, session.get(Job, "j"), reports[start : start + batch])

    def thinned(after=-1):
        with db.read() as session:
            return {
                row["step"]
                for row in curves.read_thinned(session, "j", after=after, before=None, max_points=10)
            }

    add_job(db, [])
    report(range(1, 700), {5: 99, 20: 50, 390: 7, 400: 8})
    assert {20, 400} <= thinned(after=10)
    with db.write() as session:
        curves.rewind(session, session.get(Job, "j"), 395)
    assert 390 in thinned()
    report(range(396, 700), {})
    assert {5, 390} <= thinned()


def test_a_step_reported_twice_has_one_row(db):
    add_job(db, [[Metrics(1, {"train_loss": 2.0}, 1)], [Metrics(1, {"valid_loss": 3.0}, 1)]])
    with db.read() as session:
        assert curves.read(session, "j") == [{"step": 1, "train_loss": 2.0, "valid_loss": 3.0}]


def test_a_name_like_a_formula_stays_text_in_the_csv(db, tmp_path):
    add_job(db, [[Metrics(1, {"train_loss": 2.0}, 1), Metrics(2, {'=cmd("x"),\n': -1.0}, 2)]])
    curves.write_csv(db, "j", tmp_path / "results.csv")
    with (tmp_path / "results.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["step", "train_loss", '\'=cmd("x"),\n'], ["1", "2.0", ""], ["2", "", "-1.0"]]
