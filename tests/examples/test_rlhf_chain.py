import re
import subprocess
import sys
from functools import partial

from testkit.client import error_of
from testkit.servers import ROOT, run_service


def test_the_chain_runs_its_three_jobs_through_the_service(tiny_model_folder, tmp_path):
    with run_service(tmp_path, models_dir=tiny_model_folder.parent) as service:
        command = [sys.executable, ROOT / "examples/rlhf_chain.py", "--model", "tiny", "--max-steps", "1"]
        output = subprocess.check_output(command, env=service.environment, text=True)
        policy, judge, tuned = service.get("/v1/fine_tuning/jobs")["data"]
        grader, messages = policy["method"]["reinforcement"]["grader"], [{"role": "user", "content": "Help."}]
        trial = partial(
            service.openai().fine_tuning.alpha.graders.run, grader=grader, item={"messages": messages}
        )
        assert trial(model_sample="Sorry!").reward != trial(model_sample="No.").reward
        chat = service.http.post(
            "/v1/chat/completions", json={"model": grader["model"], "messages": messages}
        )
        assert error_of(chat, 400)["param"] == "model"
        samples = service.get(f"/v1/fine_tuning/jobs/{policy['id']}/samples")["data"]

    assert policy["model"] == judge["model"] == tuned["fine_tuned_model"]
    assert grader["model"] == judge["fine_tuned_model"]
    assert len(re.findall(r"^ +-?\d+\.\d\d  ", output, re.MULTILINE)) == 16  # rewards, before and after
    assert policy["fine_tuned_model"] in output
    assert policy["latest_metrics"]["train_reward_mean"] is not None
    assert samples[0]["samples"][0]["reward"] != 0
