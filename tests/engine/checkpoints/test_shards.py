import pytest
import torch
from safetensors.torch import load_file

from megatune_engine.checkpoints import shards
from megatune_engine.checkpoints.shards import PiecewiseTensor, Shard, TensorGroup
from megatune_engine.errors import TrainingError
from megatune_engine.models.tensor_files import TensorHeader
from megatune_engine.system.disk_io import ProgressCounter
from testkit.loaded_models import assert_same_bits, ignore

HEADER = TensorHeader(torch.Size([11, 9]), torch.float16)


def whole(tensor):
    return TensorGroup.of_one("a", HEADER, lambda: tensor, is_trained=True)


def piecewise(tensor):
    return PiecewiseTensor("a", HEADER, tensor.reshape(-1).__getitem__, is_trained=True)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 64)

    def write(group):
        Shard("file", [group]).writing(tmp_path, ProgressCounter(ignore, "saving", 0)).run()
        return load_file(tmp_path / "file")

    return write


@pytest.mark.parametrize("group_of", [whole, piecewise])
def test_a_tensor_of_several_pieces_is_cast_and_written_in_order(write, group_of):
    tensor = torch.randn(9, 11).T
    assert_same_bits(write(group_of(tensor)), {"a": tensor.half()})


@pytest.mark.parametrize("group_of", [whole, piecewise])
@pytest.mark.parametrize("value", [torch.nan, 1e5])
def test_the_last_piece_of_a_trained_tensor_must_be_finite_too(write, group_of, value):
    tensor = torch.ones(HEADER.shape)
    tensor[-1, -1] = value
    with pytest.raises(TrainingError, match="a is not finite in float16"):
        write(group_of(tensor))


def test_a_tensor_of_another_shape_than_its_header_is_refused(write):
    with pytest.raises(ValueError, match=r"announced as \[11, 9\], and is \[9, 11\]"):
        write(whole(torch.ones(9, 11)))
