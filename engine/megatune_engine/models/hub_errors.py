"""Why a download from the Hugging Face hub failed, and whether another try may succeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2
import tenacity
from huggingface_hub import errors

from megatune_engine.errors import DownloadError, ModelError
from megatune_engine.reports import Message, Reporter
from megatune_engine.spec import ModelSource
from megatune_engine.system.disk_space import is_disk_full

Result = TypeVar("Result")

_PAUSES = (1, 2, 4, 8, 16)  # in seconds
TRANSIENT_STATUSES = {408, 429, *range(500, 600)}


class NotCachedError(ModelError):
    """This machine is offline (HF_HUB_OFFLINE) and has not cached the model. Another machine may have."""


def with_retries(action: Callable[[], Result], report: Reporter) -> Result:
    """Retries for about half a minute. Then it raises, so that the worker can run another job and try later."""

    def tell(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        report(Message(f"{state.outcome.exception()} Trying again in {state.upcoming_sleep:g} s.", "warn"))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(DownloadError),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
        stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
        before_sleep=tell,
        reraise=True,
    )
    return retrying(action)


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    """Turns any error of the hub's client into a `ModelError`, which is a `DownloadError` if a retry may help."""
    try:
        yield
    except Exception as error:
        kind, message = _explain(source, error)
        raise kind(message, param="model") from error


def _explain(source: ModelSource, error: BaseException | None) -> tuple[type[ModelError], str]:
    unreachable = f"Hugging Face cannot be reached, and {source} is not in its cache on this machine."
    match error:
        case errors.GatedRepoError():
            return ModelError, (
                f"{source} is gated. Accept its terms at https://huggingface.co/{source.location}, and set "
                "HF_TOKEN to that account's token where MegaTune runs."
            )
        case errors.RepositoryNotFoundError():
            return (
                ModelError,
                f"Hugging Face has no model {source}. Check the name; if it is private, set HF_TOKEN.",
            )
        case errors.RevisionNotFoundError():
            return ModelError, f"{source} has no revision {source.revision}."
        case errors.HFValidationError():
            return ModelError, f"{source} is not a Hugging Face model id, which looks like Qwen/Qwen3-8B."
        case errors.SafetensorsParsingError():
            return ModelError, f"A weights file of {source} is damaged: {error}"
        case errors.OfflineModeIsEnabled() | None:
            return NotCachedError, unreachable
        case errors.HfHubHTTPError():
            status = error.response.status_code
            answer = f"Hugging Face answered {status} when asked for {source}."
            if status in TRANSIENT_STATUSES:
                return DownloadError, answer
            return ModelError, f"{answer} Check the name, and HF_TOKEN."
        case errors.RevisionResolutionError() | errors.LocalEntryNotFoundError():
            return _explain(source, error.__cause__)
        case httpx2.ConnectError():
            return DownloadError, unreachable
        case OSError(strerror=str(cause)):
            is_transient = is_disk_full(error) or isinstance(error, ConnectionError | TimeoutError)
            return DownloadError if is_transient else ModelError, f"Downloading {source} failed: {cause}."
    # A timeout or a broken connection, mostly. Its message may hold a signed address.
    return DownloadError, f"Downloading {source} failed with {type(error).__name__}."
