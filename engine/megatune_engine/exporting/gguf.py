"""A checkpoint as one GGUF file, with a Modelfile and a card. llama.cpp's own programs write the file."""

import shutil
from pathlib import Path

from megatune_engine.checkpoints.card import CARD_NAME, assemble_card, read_card
from megatune_engine.data.rendering.template import ChatTemplate
from megatune_engine.errors import ConfigError, ModelError
from megatune_engine.exporting.capacity import largest_tensor, require_room
from megatune_engine.exporting.gguf_tokens import adds_bos, corrected_metadata
from megatune_engine.exporting.llama_cpp import QUANTIZER, LlamaCpp, UnsupportedError
from megatune_engine.exporting.merging import Merge
from megatune_engine.exporting.ollama import render_modelfile
from megatune_engine.exporting.spec import Quantization
from megatune_engine.generation.renderers import renderer_for
from megatune_engine.models.checksums import file_sha256, verify_weights
from megatune_engine.models.hub import LICENSE_FILES, ModelFiles
from megatune_engine.models.skeleton import Skeleton
from megatune_engine.reports import Message, Reporter, SavedFile
from megatune_engine.system.disk_io import ProgressCounter

# The types that the converter can write without the quantizer. Every other type is smaller than q8_0.
_BYTES_A_WEIGHT = {"f32": 4, "bf16": 2, "f16": 2, "q8_0": 34 / 32}
_HOST_BYTES_A_WEIGHT = 12  # of the largest tensor, which both programs hold in fp32 and in copies
_TRIAL_FROM_BYTES = 2 * 10**9  # a smaller model is merged in about the time that a trial takes


class GgufExport:
    def __init__(
        self, files: ModelFiles, skeleton: Skeleton, kind: Quantization, llama_cpp: LlamaCpp, report: Reporter
    ) -> None:
        self._files, self._skeleton, self._kind = files, skeleton, kind
        self._llama_cpp, self._report = llama_cpp, report
        self._name = f"model-{kind.upper()}.gguf"
        self._renderer = renderer_for(files)
        self._metadata = corrected_metadata(files, self._renderer)
        # Only the quantizer can set metadata, so a correction sends every type through it.
        self._quantizes = kind not in _BYTES_A_WEIGHT or bool(self._metadata)
        self._unquantized = kind if kind in ("f32", "bf16", "f16") else "auto"  # the quantizer's input
        if self._quantizes and not llama_cpp.quantizer:
            raise self._no_quantizer()
        self._merge = Merge(files, skeleton, report) if skeleton.adapter else None

    def require_room(self, folder: Path) -> None:
        """The disk holds the converter's file, with first the merged model beside it and then the quantized file."""
        weights, merge = self._skeleton.parameters, self._merge
        final = weights * _BYTES_A_WEIGHT.get(self._kind, _BYTES_A_WEIGHT["q8_0"])
        converted = weights * _BYTES_A_WEIGHT.get(self._unquantized, 2) if self._quantizes else final
        beside = max(merge.disk_bytes if merge else 0, final if self._quantizes else 0)
        host_bytes = _HOST_BYTES_A_WEIGHT * largest_tensor(self._skeleton)
        require_room(
            folder,
            disk_bytes=int(converted + beside),
            host_bytes=max(host_bytes, merge.host_bytes if merge else 0),
        )

    def write(self, folder: Path, scratch: Path) -> list[SavedFile]:
        """Returns the GGUF file."""
        target, merged = folder / self._name, scratch / "model"
        converted = scratch / "unquantized.gguf" if self._quantizes else target
        if self._merge:
            if self._merge.disk_bytes >= _TRIAL_FROM_BYTES:
                self._try_converter(self._merge, scratch / "trial")
            self._report(Message("Merging the adapter into its base model."))
            self._merge.write(merged)
        else:
            verify_weights(self._files.fetch_weights(self._report), self._report)
        self._report(Message(f"Converting to GGUF, as {self._kind}."))
        outtype = self._unquantized if self._quantizes else self._kind
        self._convert(merged if self._merge else self._files.folder, converted, "--outtype", outtype)
        if self._quantizes:
            shutil.rmtree(merged, ignore_errors=True)
            self._llama_cpp.quantize(converted, target, self._kind, self._metadata)

        (folder / "Modelfile").write_text(self._modelfile(), encoding="utf-8")
        (folder / CARD_NAME).write_text(self._card(), encoding="utf-8")
        self._files.copy_files(LICENSE_FILES, folder)
        size = target.stat().st_size
        sha256 = file_sha256(target, ProgressCounter(self._report, "saving", size))
        return [SavedFile(self._name, size, sha256)]

    def _try_converter(self, merge: Merge, folder: Path) -> None:
        """Finds an unknown architecture or tokenizer before a long merge."""
        merge.write_settings(folder)
        try:
            self._convert(folder, folder / "vocabulary.gguf", "--vocab-only")
        except UnsupportedError:
            raise
        except ModelError:
            self._report(Message("llama.cpp cannot check this model without its weights."))

    def _convert(self, model: Path, target: Path, *options: str) -> None:
        trusted = self._files.source.trust_remote_code
        self._llama_cpp.convert(model, target, options, trust_remote_code=trusted)

    def _no_quantizer(self) -> ConfigError:
        missing = (
            f"llama.cpp's {QUANTIZER}, which is neither in MEGATUNE_LLAMA_CPP_DIR nor on the worker's PATH"
        )
        if self._metadata:
            return ConfigError(
                f"Setting this model's start and stop tokens needs {missing}. Build or install it.",
                param="format",
            )
        return ConfigError(
            f"{self._kind} needs {missing}. Build or install it, or choose one of {', '.join(_BYTES_A_WEIGHT)}.",
            param="quantization",
        )

    def _modelfile(self) -> str:
        tokenizer = self._renderer.tokenizer
        stops = [text for token in self._renderer.generation_stop_ids if (text := tokenizer.decode(token))]
        added_bos = tokenizer.bos_token if adds_bos(tokenizer) else ""
        return render_modelfile(self._name, ChatTemplate(tokenizer), added_bos, stops, self._report)

    def _card(self) -> str:
        data, tables = read_card(self._files.source.adapter or self._files.folder)
        data["library_name"], data["tags"] = "gguf", [*(data.get("tags") or ()), "gguf"]
        origin = tables.get("Origin", {})
        parent = origin.get("Earlier adapter") or origin.get("Base model") or self._files.name
        commands = f"llama-server -m {self._name} --jinja\nollama create my-model -f Modelfile"
        use = [f"## Use\n\nWith llama.cpp, or with Ollama:\n\n```bash\n{commands}\n```"]
        if "Metrics" in tables:
            use.append(f"The metrics below are from training, before the conversion to {self._kind}.")
        return assemble_card(data, f"A fine-tune of {parent}, as GGUF", use, tables)
