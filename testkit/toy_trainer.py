"""Stands in for the engine where a test is about the service: the same reports, quickly and without torch.

Its "weights" are a hash chain over the steps, so a lost or repeated step changes the result. The `toy` field
of the training file's first row scripts it:

- `pace`: seconds a step
- `hold_at`: from this step on, wait for the file `release`, still reporting progress and obeying a stop
- `raise_at`, `segfault_at`, `hang_at`, `fill_disk_at`: a step at which to do that, unless `release` exists
- `hub_is_down`: the model cannot be downloaded, unless `release` exists
- `judge_is_down`: a judge's server does not answer
- `check_hangs`: `precheck` waits until `release` exists
- `needs`: a variable that must be in the environment, or the machine counts as too small
- `valid_losses`: the validation loss of each step from 1, which that step's checkpoint has too
- `print`: text for its own output, in which `$NAME` is replaced from the environment
- `say`: a message to report, in which `$NAME` is replaced from the environment
"""

import dataclasses
import hashlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from megatune_engine.errors import CapacityError, DownloadError
from megatune_engine.graders.judges.base import JudgeUnavailableError
from megatune_engine.reports import Message, Metrics, Planned, Progress, Sample, Samples, Saved, SavedFile
from megatune_engine.system.disk_space import lack_of_space

_CALL = {"id": "call_0", "type": "function", "function": {"name": "count", "arguments": "{}"}}
_ROLLOUT = (
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call_0", "name": "count", "content": "<b>0</b>"},
    {"role": "assistant", "content": "0!"},
)


def train(spec, *, folder, report, device, resume_from, should_stop, **limits):
    script = _script(spec)
    given = spec.hyperparameters
    settled = dataclasses.replace(given, batch_size=given.batch_size or 4, max_steps=given.max_steps or 5)
    if "needs" in script and script["needs"] not in os.environ:
        raise CapacityError(f"The job needs {script['needs']}.")
    if script.get("hub_is_down") and not _is_released(script):
        raise DownloadError("Hugging Face answered 503 when asked for toy.")
    if script.get("judge_is_down"):
        raise JudgeUnavailableError("The judge answered 503.")
    if limits:
        report(Message("Limited.", data=limits))
    if "print" in script:
        print(os.path.expandvars(script["print"]), flush=True)
    if "say" in script:
        report(Message(os.path.expandvars(script["say"])))
    report(Message("Loaded.", data={"source": {k: str(v) for k, v in vars(spec.model).items() if v}}))
    report(Planned(settled, settled.max_steps, spec.model.revision or "toy-revision", {"device": device}))
    subprocess.Popen(["sleep", "1000"])  # as compile workers and graders do, and it must not be left behind

    if resume_from:
        step, weights = json.loads((resume_from / "state/state.json").read_text())
    else:
        step, weights = 0, str(spec.seed)
        report(Metrics(0, {"valid_loss": 2.0}, 0))
        report(Samples(0, (Sample("Say 0.", "What?"),)))
    while step < settled.max_steps:
        step += 1
        _misbehave(script, step)
        time.sleep(script.get("pace", 0))
        weights = hashlib.sha256(f"{weights} {step}".encode()).hexdigest()
        loss = 1 / step + int(weights[:4], 16) / 1e6
        report(Metrics(step, {"train_loss": loss, "grad_norm": 1.0, "tokens_per_second": 100.0}, 10 * step))
        report(Progress("training", step, settled.max_steps, "steps"))
        if step == settled.max_steps:
            break
        if is_due := step % (settled.checkpoint_interval or 10**9) == 0 and not lack_of_space(folder, 0):
            report(_save(spec, folder, step, weights, report))
        while step >= script.get("hold_at", 10**9) and not (_is_released(script) or should_stop()):
            report(Progress("training", step, settled.max_steps, "steps"))
            time.sleep(0.05)
        if should_stop():
            if not is_due:
                report(_save(spec, folder, step, weights, report))
            return False
    report(Metrics(step, {"valid_loss": 0.5}, 10 * step))
    sample = Sample("Say 0.", "0!", reasoning="It asks for 0.", tool_calls=(_CALL,))
    report(Samples(step, (Sample("Say 0.", "0!", messages=_ROLLOUT) if spec.environment else sample,)))
    report(_save(spec, folder, step, weights, report, final=True))
    return True


def precheck(spec, folder):
    script = _script(spec)
    while script.get("check_hangs") and not _is_released(script):
        time.sleep(0.05)


def _script(spec):
    with (spec.training_file or spec.training_files[0].file).path.open("rb") as file:
        try:
            return json.loads(file.readline())["toy"]
        except (ValueError, KeyError):
            return {}


def _is_released(script):
    return "release" in script and Path(script["release"]).exists()


def _misbehave(script, step):
    if _is_released(script):
        return
    if step == script.get("raise_at"):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if step == script.get("segfault_at"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if step == script.get("hang_at"):
        time.sleep(1000)
    if step == script.get("fill_disk_at"):
        Path("/dev/full").write_text("checkpoint")


def _save(spec, parent, step, weights, report, final=False):
    while lack_of_space(parent, 0):
        report(Progress("waiting_for_space", 0))
        time.sleep(0.1)
    lora = spec.hyperparameters.lora
    is_adapter = lora is not None and not (final and lora.merge)
    resumable = spec.hyperparameters.resumable and not final
    folder = parent / f"step-{step:06}"
    (folder / "model").mkdir(parents=True)
    contents = {"config.json": b"{}", "model.safetensors": weights.encode() * 100}
    for name, content in contents.items():
        (folder / "model" / name).write_bytes(content)
        report(Progress("saving", 1, 2))
    if resumable:
        (folder / "state").mkdir()
        (folder / "state/state.json").write_text(json.dumps([step, weights]))
    files = tuple(
        SavedFile(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()
    )
    metrics = {"train_loss": 1 / step}
    if losses := _script(spec).get("valid_losses"):
        metrics["valid_loss"] = losses[step - 1]
    return Saved(step, folder, files, "adapter" if is_adapter else "model", resumable, final, metrics)
