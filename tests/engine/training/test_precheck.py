import shutil

import pytest

from megatune_engine.errors import ConfigError, DataError, EngineError, ModelError
from megatune_engine.spec import Lora
from megatune_engine.training.precheck import precheck
from tests.engine.jobs import run_job, sums, supervised_spec, write_jsonl

NO_SYSTEM_MESSAGES = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture
def model(tiny_model_folder, tmp_path):
    return shutil.copytree(tiny_model_folder, tmp_path / "model")


def refusal_of(spec, folder):
    """Training would have refused it in the same words."""
    with pytest.raises(EngineError) as early:
        precheck(spec, folder / "check")
    with pytest.raises(EngineError) as late:
        run_job(spec, folder / "job")
    assert (str(early.value), early.value.param) == (str(late.value), late.value.param)
    return early.value


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora": Lora(target_modules=("no_such_proj",))}, "no_such_proj"),
        ({"max_seq_len": 4096}, "only 2048 positions"),
        ({"n_epochs": 2**31 - 1}, "2,147,483,647 epochs of 3 steps"),
    ],
)
def test_a_setting_that_the_model_or_the_data_rules_out_is_refused(model, tmp_path, settings, cause):
    error = refusal_of(supervised_spec(model, tmp_path, **settings), tmp_path)
    assert isinstance(error, ConfigError)
    assert cause in str(error)


def test_an_unknown_architecture_is_refused(model, tmp_path):
    (model / "config.json").write_text('{"model_type": "novel"}')
    assert isinstance(refusal_of(supervised_spec(model, tmp_path), tmp_path), ModelError)


def test_one_late_row_that_the_template_cannot_carry_is_found(model, tmp_path):
    (model / "chat_template.jinja").write_text(NO_SYSTEM_MESSAGES)
    spec, rows = supervised_spec(model, tmp_path), sums(3000)
    write_jsonl(spec.training_file.path, rows)
    precheck(spec, tmp_path / "good")
    rows[2900]["messages"].insert(1, {"role": "system", "content": "Be brief."})
    write_jsonl(spec.training_file.path, rows)
    error = refusal_of(spec, tmp_path)
    assert isinstance(error, DataError)
    assert "line 2901" in str(error)


def test_steps_are_counted_over_the_whole_file_and_not_its_sample(model, tmp_path):
    spec = supervised_spec(model, tmp_path, n_epochs=2**20, batch_size=1)
    write_jsonl(spec.training_file.path, sums(3000))
    assert "epochs of 3,000 steps" in str(refusal_of(spec, tmp_path))
