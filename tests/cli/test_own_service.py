"""With no service running, a command starts one for itself."""

import re
import signal

from megatune_core.settings import Settings
from testkit.client import chat_rows, jsonl


def test_ctrl_c_pauses_the_job_and_other_commands_borrow_or_wait(terminal, tiny_model_folder, tmp_path):
    terminal.set(MEGATUNE_MODELS_DIR=tiny_model_folder.parent, OMP_NUM_THREADS=1)
    (tmp_path / "train.jsonl").write_bytes(jsonl(chat_rows()))

    with terminal.process(
        "train train.jsonl --model tiny --max-steps 1000000", prints="training loss"
    ) as first:
        (job,) = terminal("jobs list --json").json
        assert job["status"] == "running"
        with terminal.process("chat tiny Hello", prints="Waiting for another") as second:
            assert second.stop(signal.SIGINT) == 130
        assert first.stop(signal.SIGINT) == 130

    assert f"megatune jobs resume {job['id']}" in first.log.read_text()
    assert Settings().local_url() is None
    shown = terminal(f"jobs show {job['id']}").out
    assert re.search(r"Status +paused", shown)
    assert re.search(r"step (\d+)/1,000,000.*ckpt-step-\1\b", shown, re.DOTALL)
