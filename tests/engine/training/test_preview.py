from megatune_engine.reports import Metrics
from megatune_engine.training.preview import preview
from tests.engine.jobs import run_job, supervised_spec


def test_the_preview_counts_what_one_epoch_then_trains(tiny_model_folder, tmp_path):
    spec = supervised_spec(tiny_model_folder, tmp_path, n_epochs=1)
    shown, run = preview(spec, folder=tmp_path), run_job(spec, tmp_path)
    last = run.of(Metrics)[-1]
    assert (shown["examples"], shown["steps"], shown["trained_tokens"]) == (
        10,
        last.step,
        last.trained_tokens,
    )
    assert [part["text"] for part in shown["samples"][1]["segments"] if part["trained"]] == ["2!<|im_end|>"]
