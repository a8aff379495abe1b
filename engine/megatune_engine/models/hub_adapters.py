"""Fetches an adapter from the Hugging Face hub."""

from dataclasses import replace

from megatune_engine.models.adapter import CONFIG_NAME, PRECISION_NAME, WEIGHTS_NAME, require_safetensors
from megatune_engine.models.chat_templates import DEFAULT_FILE, NAMED_FOLDER
from megatune_engine.models.checksums import SUMS_NAME
from megatune_engine.models.downloads import take_snapshot
from megatune_engine.models.tokenizer_files import TOKENIZER_FILES
from megatune_engine.spec import ModelSource

_SMALL_FILES = (
    *(CONFIG_NAME, PRECISION_NAME, SUMS_NAME, "generation_config.json"),
    *(DEFAULT_FILE, f"{NAMED_FOLDER}/*.jinja", *TOKENIZER_FILES),
)


def with_local_adapter(source: ModelSource) -> ModelSource:
    """`source`, with any `hub_adapter` downloaded and named as its `adapter` folder.

    Even a preview fetches the adapter's weights, since only they say which modules it adapts.
    """
    if source.hub_adapter is None:
        return source
    code = ["*.py"] if source.trust_remote_code else []
    snapshot = take_snapshot(source.hub_adapter, [*_SMALL_FILES, *code])
    require_safetensors(snapshot.sizes)
    snapshot.fetch([WEIGHTS_NAME], lambda report: None)
    name = source.adapter_name or str(source.hub_adapter)
    return replace(source, adapter=snapshot.folder, hub_adapter=None, adapter_name=name)
