"""Gives stored files and checkpoints local paths."""

from dataclasses import dataclass
from pathlib import Path

from megatune_core.db.tables import Checkpoint, File
from megatune_core.errors import InvalidRequestError
from megatune_core.models import lookup
from megatune_core.models.lookup import ModelRef
from megatune_core.service import Service
from megatune_core.storage.backend import OnProgress, unwatched
from megatune_engine.spec import DataFile, ModelSource


@dataclass(frozen=True)
class Fetcher:
    """Copies from object storage go in `folder`. A preview turns `weights` off, to leave a model's weights out."""

    service: Service
    folder: Path
    on_progress: OnProgress = unwatched
    weights: bool = True

    def model(self, ref: ModelRef) -> ModelSource:
        return lookup.source_of(ref, self.service.settings, self.checkpoint)

    def file(self, file_id: str) -> DataFile:
        with self.service.db.read() as session:
            file = session.get(File, file_id)
        if file is None:
            raise _deleted(file_id)
        return DataFile(self.stored(file.key), file.filename, file.encoding)

    def checkpoint(self, checkpoint_id: str) -> Path:
        """The folder that users download."""
        with self.service.db.read() as session:
            checkpoint = session.get(Checkpoint, checkpoint_id)
        if checkpoint is None:
            raise _deleted(checkpoint_id)
        return self.stored(f"{checkpoint.key}/model")

    def stored(self, key: str) -> Path:
        return self.service.storage.fetch(key, self.folder, self.on_progress, self._is_wanted)

    def _is_wanted(self, path: str) -> bool:
        return self.weights or not (Path(path).name.startswith("model") and path.endswith(".safetensors"))


def _deleted(input_id: str) -> InvalidRequestError:
    return InvalidRequestError(f"{input_id} has been deleted.", code="input_deleted")
