"""The GGUF metadata to set where llama.cpp would start a prompt, or end a reply, differently from training."""

from transformers import PreTrainedTokenizerBase

from megatune_engine.data.rendering import Renderer, probes
from megatune_engine.models.generation_settings import stated_stop_ids
from megatune_engine.models.hub import ModelFiles

_PREFIX = "tokenizer.ggml."


def corrected_metadata(files: ModelFiles, renderer: Renderer) -> dict[str, int | bool]:
    """Empty for a model that the converter gets right."""
    tokenizer, eos = renderer.tokenizer, renderer.tokenizer.eos_token_id
    # llama.cpp stops on its eos, eot and eom tokens and on a few well-known names, not on a generation config's
    # tokens. The eos token must stay the tokenizer's, since chat templates print it.
    ends = [token for token in renderer.stop_token_ids if token != eos]
    metadata: dict[str, int | bool] = dict(zip(("eot_token_id", "eom_token_id"), ends, strict=False))
    # The converter finds the eos token in tokenizer.json, or else in a config that names only one.
    is_found = (files.tokenizer_folder / "tokenizer.json").is_file() or stated_stop_ids(files) == [eos]
    if eos is not None and not is_found:
        metadata["eos_token_id"] = eos
    # llama.cpp puts around every prompt what the tokenizer would. Training has only what the template writes.
    if adds_bos(tokenizer) and renderer.prompt([probes.USER])[0] != tokenizer.bos_token_id:
        metadata["add_bos_token"] = False
    if tokenizer.encode("a")[-1] == eos:
        metadata["add_eos_token"] = False
    return {_PREFIX + key: value for key, value in metadata.items()}


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
