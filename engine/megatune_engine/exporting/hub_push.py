"""Pushes a model's folder to the Hugging Face hub, as one commit, with the operator's `HF_TOKEN`."""

import io
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils import disable_progress_bars

from megatune_engine.errors import CheckpointError, ConfigError, DownloadError, EngineError
from megatune_engine.exporting.spec import HubRepo, PushSpec
from megatune_engine.models.chat_templates import NAMED_FOLDER
from megatune_engine.models.hub_errors import TRANSIENT_STATUSES
from megatune_engine.models.tokenizer_files import TOKENIZER_FILES
from megatune_engine.reports import Message, Progress, Reporter

_PARAM = "push_to_hub.repo"
# What loaders look for at the top of a repository. Left from an earlier model, any of these could be loaded in
# place of the new one, or mixed into it.
_MODEL_FILES = (
    *("*.safetensors", "*.gguf", "pytorch_model*.bin", "adapter_model.bin", "*.index.json"),
    *("config.json", "generation_config.json", "adapter_config.json", "*processor_config.json"),
    *("base_precision.json", "chat_template.*", "Modelfile"),
    *TOKENIZER_FILES,
)
_XET_STATUS = re.compile(r"HTTP status client error \((\d+)")  # Xet gives the status only in its message
_CAUSE_CHARS = 300


def push(spec: PushSpec, *, folder: Path, report: Reporter) -> str:
    """Returns the commit's URL. Files that the hub has already are not sent again.

    `folder` is the working folder that a worker gives every task. A push does not use it.
    """
    if not (token := os.environ.get("HF_TOKEN", "").strip()):
        raise ConfigError(
            "Pushing to Hugging Face needs HF_TOKEN on the worker, set to a token that may write.",
            param=_PARAM,
        )
    files = sorted(filter(Path.is_file, spec.files.rglob("*")))
    paths = {path.relative_to(spec.files).as_posix(): path for path in files}
    if not paths:
        raise CheckpointError("The checkpoint's files are missing, so there is nothing to push.")
    api = HfApi(token=token, library_name="megatune")
    try:
        repo, present = _open_repo(api, spec.to, report)
        with disable_progress_bars():
            additions = _upload(api, repo, paths, report)
        stale = [name for name in present if name not in paths and _is_model_file(name)]
        operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, stale)]
        commit = api.create_commit(repo, operations, commit_message="Upload a model trained with MegaTune")
    except EngineError:
        raise
    except Exception as error:  # Xet's Rust code raises nothing narrower
        raise _explain(spec.to.repo, error) from error
    if stale:
        more = f" and {len(stale) - 3} more" if len(stale) > 3 else ""
        text = f"Removed an earlier model's files from {repo}: {', '.join(stale[:3])}{more}."
        report(Message(f"{text} Its history still has them."))
    return commit.commit_url


def _open_repo(api: HfApi, to: HubRepo, report: Reporter) -> tuple[str, list[str]]:
    """Creates the repository if need be, and returns its full id and its files. It never changes visibility."""
    repo = api.create_repo(to.repo, private=to.private, exist_ok=True).repo_id
    info = api.model_info(repo)
    if to.private and not info.private:
        raise ConfigError(
            f"{repo} exists and is public, so nothing was pushed. Make it private on Hugging Face, choose another "
            "name, or ask for a public push.",
            param=_PARAM,
        )
    if info.private and not to.private:
        report(Message(f"{repo} exists and is private. It stays so until you change its settings.", "warn"))
    return repo, [file.rfilename for file in info.siblings or ()]


def _upload(api: HfApi, repo: str, paths: dict[str, Path], report: Reporter) -> list[CommitOperationAdd]:
    """Sends the large files, one at a time, since a model can have more shards than a process may hold open."""
    additions = []
    done, total = 0, sum(path.stat().st_size for path in paths.values())
    for name, path in paths.items():
        with _ReportingFile(path, report, done, total) as file:
            addition = CommitOperationAdd(name, file)
            file.is_hashed = True
            api.preupload_lfs_files(repo, [addition], free_memory=False)
        addition.path_or_fileobj = str(path)  # a small file travels in the commit itself
        additions.append(addition)
        done += addition.upload_info.size
        report(Progress("pushing", done, total))
    return additions


class _ReportingFile(io.BufferedReader):
    """The hub's client takes no callback for an upload. It reads a file once to hash it, and again as it sends it."""

    def __init__(self, path: Path, report: Reporter, done: int, total: int) -> None:
        super().__init__(io.FileIO(path))
        self._report, self._done, self._total = report, done, total
        self.is_hashed = False

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        self._report(Progress("pushing", self._done + (self.tell() if self.is_hashed else 0), self._total))
        return piece


def _is_model_file(name: str) -> bool:
    if "/" in name:
        return name.startswith(f"{NAMED_FOLDER}/")
    return any(fnmatchcase(name, pattern) for pattern in _MODEL_FILES)


def _explain(repo: str, error: BaseException) -> EngineError:
    match error:
        case errors.HfHubHTTPError():
            return _explain_status(repo, error.response.status_code, error.server_message or "")
        case ConnectionError() if found := _XET_STATUS.search(str(error)):
            return _explain_status(repo, int(found[1]), "")
        case errors.OfflineModeIsEnabled():
            return ConfigError("HF_HUB_OFFLINE is set on the worker, so it cannot push.", param=_PARAM)
        case RuntimeError(__cause__=BaseException() as cause):  # the client wraps the failure of an upload
            return _explain(repo, cause)
        case ValueError() if type(error) is ValueError:  # raised for a card or a file that the hub refused
            said = " ".join(str(error).split())[:_CAUSE_CHARS]
            return ConfigError(f'Hugging Face refused the push to {repo}: "{said}".', param=_PARAM)
        case FileNotFoundError() | PermissionError():
            return CheckpointError(f"The checkpoint cannot be read: {error.strerror}.")
    # A timeout or a broken connection, mostly. Its message may hold a signed address.
    return DownloadError(f"The push to {repo} broke off with {type(error).__name__}.", param=_PARAM)


def _explain_status(repo: str, status: int, said: str) -> EngineError:
    quoted = f': "{said[:_CAUSE_CHARS]}"' if said else ""
    answer = f"Hugging Face answered {status} to the push to {repo}{quoted}."
    if status in TRANSIENT_STATUSES:
        return DownloadError(answer, param=_PARAM)
    if status in (401, 403, 404):
        answer += " Check the name, and that the worker's HF_TOKEN is valid and may write there."
    return ConfigError(answer, param=_PARAM)
