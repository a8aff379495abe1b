"""Model graders through the service and the command line."""

import json
import shutil

import pytest

from testkit.client import error_of
from testkit.judge_server import KEY, completion, refusal, result, run_judge_server
from testkit.service import run_service
from tests.engine.graders.judges.configs import LABEL, SCORE
from tests.terminal import Terminal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

GRADERS = "/v1/fine_tuning/alpha/graders"


@pytest.fixture(scope="module")
def judge():
    with run_judge_server() as server:
        yield server


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model_folder, judge):
    """The engine's processes get no other variable that begins as the key's does."""
    folder = tmp_path_factory.mktemp("judges")
    shutil.copytree(tiny_model_folder, folder / "models/tiny")
    server = judge.setting("MEGATUNE_JUDGE_KEY")
    judges = json.dumps({"judge": server, "other": server})
    environment = {"HF_HUB_OFFLINE": "1", "MEGATUNE_JUDGES": judges, "MEGATUNE_JUDGE_KEY": KEY}
    with run_service(folder, toy=True, models_dir=folder / "models", environment=environment) as service:
        yield service
        kept = [*folder.glob("*.log"), *service.settings.data_dir.glob("megatune.db*")]
        assert not [
            path for path in kept for secret in (KEY, judge.url) if secret.encode() in path.read_bytes()
        ]


@pytest.fixture
def megatune(service, tmp_path, monkeypatch, capsys):
    terminal = Terminal(tmp_path, monkeypatch, capsys)
    terminal.set(
        MEGATUNE_URL=service.url,
        MEGATUNE_API_KEY=service.api_key,
        MEGATUNE_DATA_DIR=service.settings.data_dir,
    )
    return terminal


def test_a_trial_has_openais_usage_and_flags(service, judge):
    graders = (
        service.openai().copy(_extra_kwargs={"_strict_response_validation": True}).fine_tuning.alpha.graders
    )
    answers = {
        "fine": result(0.25),
        "parse": completion("Hmm."),
        "refusal": completion(None, refusal="No."),
        "server": refusal(400, "Too long."),
    }
    judge.answer = answers.get
    assert graders.validate(grader=SCORE).grader.type == "score_model"
    trial = graders.run(grader=SCORE, model_sample="fine")
    assert (trial.reward, trial.metadata.token_usage, trial.metadata.sampled_model_name) == (
        0.25,
        34,
        "judge",
    )
    assert trial.api_model_grader_token_usage_per_model["judge"]["completion_tokens"] == 4
    assert not any(trial.metadata.errors.to_dict().values())
    for kind in ("parse", "refusal", "server"):
        errors = graders.run(grader=SCORE, model_sample=kind).metadata.errors.to_dict()
        assert [flag for flag, value in errors.items() if value is True] == [f"model_grader_{kind}_error"]
    assert errors["model_grader_server_error_details"] == "The judge judge answered 400. It said: Too long."


def test_users_learn_the_judges_names_and_nothing_else(service, megatune):
    assert megatune("grade --judges").out.split() == ["judge", "other"]
    assert megatune("grade --judges --json").json[0] == {"id": "judge", "object": "judge"}
    assert "Give a grader and a reply" in megatune("grade", exits=2).err
    for grader, words in [
        (SCORE | {"model": "no such name"}, "(MEGATUNE_JUDGES) are: judge, other."),
        ({"type": "reward_model", "model": "judge"}, "not a reward model"),
    ]:
        assert (
            words
            in error_of(service.http.post(f"{GRADERS}/validate", json={"grader": grader}), 400)["message"]
        )


def test_a_folder_and_a_server_judge_together_on_a_worker(
    service, judge, megatune, tiny_model_folder, tmp_path
):
    judge.answer = lambda text: result(0.5)
    parts = {"near": LABEL | {"model": str(tiny_model_folder)}, "far": SCORE}
    (tmp_path / "both.json").write_text(
        json.dumps({"type": "multi", "graders": parts, "calculate_output": "near + far"})
    )
    trial = megatune("grade both.json fine --json").json
    scores = trial["metadata"]["scores"]
    assert trial["sub_rewards"] == {"near": scores["near.good"] > scores["near.bad"], "far": 0.5}
    assert len(trial["model_grader_token_usage_per_model"]) == 2
    assert f"near.good {scores['near.good']:.0%}" in megatune("grade both.json fine").out
