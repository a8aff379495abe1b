"""A model taken from its folder into a host store, as a job takes it, and saved again."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch.func import functional_call

from megatune_engine.checkpoints.export import Export
from megatune_engine.checkpoints.loading import load_weights, packed_as_stored
from megatune_engine.checkpoints.saving import save_checkpoint
from megatune_engine.models.base_precision import with_packing
from megatune_engine.models.hub import ModelFiles, locate
from megatune_engine.models.skeleton import Skeleton, build_skeleton
from megatune_engine.spec import ModelSource
from megatune_engine.store.host_store import HostStore

TOKENS = torch.arange(10, 34).view(2, 12) * 7
CARD = {
    "method": "supervised",
    "settings": {"learning_rate": 1e-5, "beta": None},
    "data_sha256": "ab" * 32,
    "step": 3,
    "metrics": {"train_loss": 1.25},
}


def ignore(report):
    pass


@dataclass
class Loaded:
    files: ModelFiles
    skeleton: Skeleton
    store: HostStore

    @property
    def trainable(self):
        return [name for name, spec in self.skeleton.tensors.items() if spec.trainable]

    def disturb(self):
        """Moves every trainable tensor and its moments, as training would."""
        generator = torch.Generator().manual_seed(1)
        for name in self.trainable:
            for part in self.store.state_parts:
                value = self.store.read(name, part)
                value = value + 0.05 * torch.randn(value.shape, generator=generator)
                self.store.write(name, value.abs() if part == "variance" else value, part)
        return self

    def state(self):
        parts = self.store.state_parts
        return {
            (name, part): self.store.read(name, part).clone() for name in self.trainable for part in parts
        }

    def logits(self, tokens=TOKENS):
        """From the skeleton's own forward pass on the store's weights."""
        weights = {name: self.store.read(name) for name in self.skeleton.tensors}
        with torch.no_grad():
            inputs = {"input_ids": tokens, "use_cache": False}
            return functional_call(self.skeleton.model.eval(), weights, (), inputs).logits

    def export(self, tokenizer=None, stop_token_ids=(2,), merge=False):
        tokenizer = tokenizer or self.files.load_tokenizer()
        return Export(
            files=self.files,
            skeleton=self.skeleton,
            tokenizer=tokenizer,
            stop_token_ids=stop_token_ids,
            merge=merge,
            **CARD,
        )

    def save(self, folder, *, progress=None, attachments=None, report=ignore, **export):
        self.saved = save_checkpoint(
            folder, self.store, self.export(**export), progress, attachments or {}, report
        )
        return folder / "model"


def load(folder, dtype=torch.float32, *, name=None, adapter_name=None, **options):
    source = ModelSource(
        location=str(folder),
        adapter=options.get("adapter"),
        trust_remote_code=options.get("trust_remote_code", False),
        name=name,
        adapter_name=adapter_name,
    )
    return load_files(locate(source), dtype, **options)


def load_files(files, dtype=torch.float32, *, layout="full", seed=0, report=ignore, **options):
    skeleton = build_skeleton(files.config, dtype, **options)
    skeleton = packed_as_stored(files, with_packing(skeleton), report)
    store = HostStore(skeleton, layout)
    load_weights(files, skeleton, store, seed=seed, report=report)
    return Loaded(files, skeleton, store)


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(input_ids=tokens, use_cache=False).logits


def stored_tensors(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def store_tensors(folder, tensors):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)  # keys and dtypes too


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
