import hashlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatune_engine.errors import ModelError
from megatune_engine.models import tensor_files
from megatune_engine.models.tensor_files import TensorHeader, list_tensors, write_tensors
from testkit.loaded_models import assert_same_bits

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
TENSORS = st.builds(
    lambda shape, dtype: (torch.arange(torch.Size(shape).numel()).view(shape) / 3).to(dtype),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(DTYPES),
)
quick = settings(derandomize=True, max_examples=50, deadline=None)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tensors") / "file.safetensors"


@quick
@given(tensors=st.dictionaries(st.text(max_size=8), TENSORS, max_size=4))
def test_each_side_reads_what_the_library_writes_and_the_reverse(path, tensors):
    save_file(tensors, path)
    stored = list_tensors(path)
    assert_same_bits({key: tensor.read() for key, tensor in stored.items()}, tensors)

    saved = write_tensors(path, stored, [tensors[key] for key in stored])
    assert_same_bits(load_file(path), tensors)
    assert (saved.bytes, saved.sha256) == (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())


def test_a_tensor_may_come_in_pieces_but_none_may_be_missing(path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SYNC_BYTES", 64)
    tensor = torch.randn(9, 11)
    headers, pieces = {"a": TensorHeader(tensor.shape, tensor.dtype)}, tensor.view(-1).split(10)
    write_tensors(path, headers, pieces)
    assert_same_bits(load_file(path), {"a": tensor})
    with pytest.raises(ValueError, match="was announced as"):
        write_tensors(path, headers, pieces[:-1])


@quick
@given(start=st.integers(0, 70), length=st.integers(0, 8), junk=st.binary(max_size=8))
def test_a_mangled_header_gives_a_model_error_or_readable_tensors(path, start, length, junk):
    save_file({"a": torch.ones(2, 3)}, path)
    data = path.read_bytes()
    path.write_bytes(data[:start] + junk + data[start + length :])
    try:
        stored = list_tensors(path)
    except ModelError:
        return
    assert [tensor.read().nbytes for tensor in stored.values()] == [24]
