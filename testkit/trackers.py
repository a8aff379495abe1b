"""Weights & Biases offline and MLflow on a folder, and reading back what their clients wrote there."""

import json
import struct
from dataclasses import dataclass, field

WANDB_KEY = "0123456789abcdef0123456789abcdef01234567"
MLFLOW_TOKEN = "a-token-for-mlflow"

_BLOCK_BYTES, _HEADER_BYTES = 32768, 7
_WHOLE, _LAST_PART = 1, 4


def local_trackers(folder):
    """The variables that keep both clients in `folder`, and off the network."""
    return {
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": WANDB_KEY,
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")},
        "MLFLOW_TRACKING_URI": str(folder / "mlruns"),
        "MLFLOW_TRACKING_TOKEN": MLFLOW_TOKEN,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


@dataclass
class WandbSession:
    """What the client wrote between opening a run and closing it."""

    run: object = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    is_preempting: bool = False
    exit_code: int | None = None


def wandb_sessions(folder):
    """Oldest first."""
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [_wandb_session(path) for path in paths]


def _wandb_session(path):
    from wandb.proto.wandb_internal_pb2 import Record

    session = WandbSession()
    for record in map(Record.FromString, _leveldb_records(path.read_bytes())):
        match record.WhichOneof("record_type"):
            case "run":
                session.run = record.run
            case "config":
                session.config |= _values(record.config.update)
            case "summary":
                session.summary |= _values(record.summary.update)
            case "history":
                session.history.append(_values(record.history.item))
            case "preempting":
                session.is_preempting = True
            case "exit":
                session.exit_code = record.exit.exit_code
    return session


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _leveldb_records(data):
    """The client has no reader in Python. Its file is a LevelDB log, after a header of its own."""
    at, record = _HEADER_BYTES, b""
    while at + _HEADER_BYTES <= len(data):
        if (room := -at % _BLOCK_BYTES) < _HEADER_BYTES:
            at += room
        _, length, kind = struct.unpack_from("<IHB", data, at)
        at += _HEADER_BYTES + length
        record += data[at - length : at]
        if kind in (_WHOLE, _LAST_PART):
            yield record
            record = b""


def mlflow_runs(experiment):
    """Each has `curves`: its (step, value) pairs, by name. Set `local_trackers` in this process first."""
    from mlflow import MlflowClient

    client = MlflowClient()
    found = client.get_experiment_by_name(experiment)
    runs = client.search_runs([found.experiment_id]) if found else []
    for run in runs:
        histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        run.curves = {
            name: [(each.step, each.value) for each in points] for name, points in histories.items()
        }
    return runs
