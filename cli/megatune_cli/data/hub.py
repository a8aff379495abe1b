"""Datasets on the Hugging Face hub. They come through its cache, with the user's own token."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from megatune_cli.errors import CommandError, InputError

if TYPE_CHECKING:
    from huggingface_hub import HfFileSystem

PREFIX = "hf://datasets/"


def open_address(address: str) -> tuple["HfFileSystem", str]:
    """A file system, and the address as a path in it. The path names a commit, so all shards are of one version."""
    from huggingface_hub import HfApi, HfFileSystem, parse_hf_uri  # slow to import

    uri = parse_hf_uri(address.rstrip("/"))
    commit = HfApi().dataset_info(uri.id, revision=uri.revision).sha
    path = f"datasets/{uri.id}@{commit}/{uri.path_in_repo}".rstrip("/")
    return HfFileSystem(skip_instance_cache=True), path


def download(address: str) -> Path:
    from huggingface_hub import hf_hub_download, parse_hf_uri

    uri = parse_hf_uri(address)
    with explained(f"{PREFIX}{uri.id}/{uri.path_in_repo}"):
        return Path(hf_hub_download(uri.id, uri.path_in_repo, repo_type="dataset", revision=uri.revision))


@contextmanager
def explained(address: str) -> Iterator[None]:
    """Turns the hub client's errors into messages that say what to do."""
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{address} is gated. Accept its terms on Hugging Face, and set HF_TOKEN to that account's token."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"Hugging Face has no dataset at {address}. Check the name; if it is private, set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{address} names a revision that the dataset does not have.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"There is no file at {address}.") from None
    except (errors.HfUriError, errors.HFValidationError):
        raise InputError(f"{address} must look like {PREFIX}OWNER/NAME, with any path after it.") from None
    except errors.HfHubHTTPError as error:
        raise CommandError(
            f"Hugging Face answered {error.response.status_code} when asked for {address}."
        ) from None
    except (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        raise CommandError(f"Hugging Face cannot be reached, so {address} cannot be read.") from None
