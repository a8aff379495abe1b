import os
import subprocess
import sys

from testkit.service import run_service
from tests.new_method import GRADER, ROWS, environment_with_new_method


def test_the_help_offers_a_new_method_and_its_hyperparameters(tmp_path):
    environment = os.environ | environment_with_new_method(tmp_path) | {"COLUMNS": "300"}
    command = [sys.executable, "-m", "megatune_cli", "train", "--help"]
    shown = subprocess.check_output(command, env=environment, text=True)
    assert "best_of_n" in shown
    assert "candidates, keep_ties, pick" in shown


def test_a_method_that_only_the_service_has_is_still_shown(terminal, tmp_path):
    with run_service(tmp_path, toy=True, environment=environment_with_new_method(tmp_path)) as service:
        job = service.train(rows=ROWS, method="best_of_n", grader=GRADER, candidates=6)
        terminal.set(MEGATUNE_URL=service.url, MEGATUNE_API_KEY=service.api_key)
        assert "candidates=6" in terminal(f"jobs show {job['id']}").out
