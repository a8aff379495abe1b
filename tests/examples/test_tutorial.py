"""The tutorial's commands, run as written but for a tiny model, which needs longer training, and the port."""

import re
import shlex

from testkit.forks import engine_server
from testkit.llama_cpp import llama_cpp_dir, save_convertible_model
from testkit.processes import ROOT, Process, program
from testkit.servers import answers
from tests.checkout import Checkout

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
_, *STEPS, SERVE, ASK = re.findall(r"```bash\n(.*?)```", TUTORIAL, re.DOTALL)
CATEGORIES = "track_order|return_item|reset_password|billing_problem"


def test_the_tutorial_leads_from_a_csv_to_a_reply_in_llama_cpp(tmp_path):
    program("jq"), program("curl"), program("llama-server")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    checkout = Checkout(tmp_path, save_convertible_model(tmp_path / "models/tiny", **sizes))
    checkout.environment |= {"MEGATUNE_LLAMA_CPP_DIR": str(llama_cpp_dir()), "COLUMNS": "160"}
    engine = engine_server(checkout.environment)
    checkout.environment |= engine.variables

    script = "".join(STEPS).replace("--epochs 4", "--epochs 20 --set eval_samples=0").replace("1e-4", "1e-2")
    printed = checkout.run(script)
    assert "[[track_order" in printed
    assert re.search(r"[1-9]\d* better, 0 worse", printed)
    (from_chat,) = re.findall(rf"^ ?({CATEGORIES})$", printed, re.MULTILINE)

    port = str(checkout.port)
    command = [*shlex.split(SERVE.replace("8080", port)), "--threads", "1", "--ctx-size", "512", "--offline"]
    health = f"http://127.0.0.1:{port}/health"
    with Process(command, tmp_path / "llama.log", lambda: answers(health), **checkout.options):
        assert checkout.run(ASK.replace("8080", port)).strip() == from_chat
