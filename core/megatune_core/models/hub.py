"""A quick look at Hugging Face, so that a mistyped model is refused now and not after hours in the queue."""

import logging

from megatune_core.models.lookup import ModelRef, unknown_model

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5


def require_on_hub(ref: ModelRef, param: str) -> None:
    """Refuses only on a clear answer. If the hub is out of reach from here, the worker has the last word."""
    if ref.origin != "hub":
        return
    import huggingface_hub as hub  # slow to import, and many installations never need it
    from huggingface_hub import errors

    if isinstance(hub.try_to_load_from_cache(ref.weights, "config.json", revision=ref.revision), str):
        return
    try:
        url = hub.hf_hub_url(ref.weights, "config.json", revision=ref.revision)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except errors.GatedRepoError:
        raise unknown_model(
            f"{ref.weights} is gated. Accept its terms on Hugging Face, and give the service an HF_TOKEN.",
            param,
        ) from None
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        raise unknown_model(
            f"There is no model {ref.weights!r} in MEGATUNE_MODELS_DIR or on Hugging Face. Check the name; a "
            "private model needs HF_TOKEN.",
            param,
        ) from None
    except Exception as error:
        log.warning("Could not look up %s on Hugging Face: %s", ref.weights, error)
