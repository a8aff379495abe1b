"""Loads a sequence classifier into a host store, with MegaTune's loader or with transformers' own."""

import torch
from safetensors import SafetensorError
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from megatune_engine.checkpoints.loading import frozen_skeleton, load_frozen
from megatune_engine.errors import ModelError
from megatune_engine.models.adapter import Adapter
from megatune_engine.models.architecture import find_layers
from megatune_engine.models.hub import ModelFiles
from megatune_engine.models.quantization import quantization_of
from megatune_engine.models.skeleton import Skeleton, index_tensors
from megatune_engine.reports import Reporter
from megatune_engine.store.host_store import HostStore


def load_classifier(files: ModelFiles, dtype: torch.dtype, report: Reporter) -> tuple[Skeleton, HostStore]:
    if _needs_our_loader(files):
        return load_frozen(files, dtype, report, scalar_head=True)
    return _move_to_store(_load_with_transformers(files, dtype, report))


def classifier_skeleton(files: ModelFiles, dtype: torch.dtype) -> Skeleton:
    """The classifier without its weights, from its configuration alone."""
    if _needs_our_loader(files):
        return frozen_skeleton(files, dtype, scalar_head=True)
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(
            files.config, dtype=dtype, trust_remote_code=files.source.trust_remote_code
        )
    return _skeleton_of(model)


def _skeleton_of(model: PreTrainedModel) -> Skeleton:
    return Skeleton(model, find_layers(model), "", *index_tensors(model.requires_grad_(False)))


def _needs_our_loader(files: ModelFiles) -> bool:
    """Only our loader keeps quantized weights packed, or applies LoRA to experts.

    It cannot load every classifier: only a decoder with one output.
    """
    if files.stored_vocab_size:  # an adapter with new tokens
        return True
    if files.source.adapter:
        lora = Adapter.open(files.source.adapter).lora
        return lora.experts or lora.base_precision != "auto" or bool(quantization_of(files.config))
    return bool(quantization_of(files.config)) and files.config.num_labels == 1


def _load_with_transformers(files: ModelFiles, dtype: torch.dtype, report: Reporter) -> PreTrainedModel:
    """It loads any classifier, including the encoders that our loader does not know."""
    adapter = files.source.adapter
    try:
        model = AutoModelForSequenceClassification.from_pretrained(
            files.fetch_weights(report),
            dtype=dtype,
            trust_remote_code=files.source.trust_remote_code,
            use_safetensors=True,
            use_kernels=False,  # transformers would otherwise fetch compiled code from the hub
            **({"num_labels": 1} if adapter else {}),
        )
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        cause = " ".join(str(error).replace(str(files.folder), files.name).split())
        raise ModelError(f"{files.name} cannot be loaded: {cause}", param="grader.model") from error
    if adapter:
        from peft import PeftModel

        Adapter.open(adapter).require_modules_in(model)
        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").get_base_model()
    return model


def _move_to_store(model: PreTrainedModel) -> tuple[Skeleton, HostStore]:
    """A tensor at a time, so that the model is never in memory twice."""
    skeleton = _skeleton_of(model)
    store, weights = HostStore(skeleton), model.state_dict()
    model.load_state_dict({name: weight.to("meta") for name, weight in weights.items()}, assign=True)
    for name in skeleton.tensors:
        store.write(name, weights.pop(name))
    return skeleton, store
