import errno
import os
import shutil
from pathlib import Path

import pytest

from megatune_core.errors import DiskFullError, ServiceError
from megatune_core.storage import scratch
from megatune_core.storage.backend import Storage


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/model").mkdir(parents=True)
    (tmp_path / "source/model/weights").write_bytes(b"0123456789")
    return tmp_path / "source"


@pytest.fixture
def other_volume(monkeypatch):
    def refuse(self, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)


def test_a_folder_is_copied_to_another_volume(tmp_path, source, other_volume):
    storage, seen = Storage(str(tmp_path / "storage")), []
    storage.put(source, "jobs/j/1-1", lambda *progress: seen.append(progress))
    assert b"".join(storage.read("jobs/j/1-1/model/weights", 2, 5)) == b"234"
    assert seen[-1] == (10, 10)
    assert (source / "model/weights").exists()


def test_a_copy_that_would_not_fit_is_refused_and_loses_nothing(tmp_path, source, other_volume, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DiskFullError, match="too full"):
        Storage(str(tmp_path / "storage")).put(source, "jobs/j/1-1")
    assert (source / "model/weights").exists()
    assert not (tmp_path / "storage/jobs/j/1-1").exists()


def test_storing_again_after_a_link_leaves_the_source_whole(tmp_path, source, request):
    storage = Storage(str(tmp_path / "storage"))
    storage.put(source, "jobs/j/1-1")
    request.getfixturevalue("other_volume")
    storage.put(source, "jobs/j/1-1")
    assert (source / "model/weights").read_bytes() == b"".join(
        storage.read("jobs/j/1-1/model/weights", 0, 10)
    )


def test_a_file_that_has_shrunk_is_never_passed_off_as_whole(tmp_path, source):
    with pytest.raises(ServiceError, match="shorter"):
        list(Storage(str(source)).read("model/weights", 0, 11))


def test_only_scratch_folders_that_nobody_holds_are_removed(tmp_path):
    abandoned = tmp_path / "work-abandoned"
    abandoned.mkdir()
    with scratch.scratch_folder(tmp_path) as held:
        for folder in (abandoned, held):
            os.utime(folder, (0, 0))
        scratch.remove_abandoned(tmp_path)
        assert list(tmp_path.iterdir()) == [held]
    assert not held.exists()


def test_a_folder_goes_whole_although_another_process_deletes_a_part_of_it(tmp_path, monkeypatch):
    for name in ("a/state", "b/model", "c/model"):
        (tmp_path / "job" / name).mkdir(parents=True)
        (tmp_path / "job" / name / "file").touch()
    unlink = os.unlink

    def unlink_after_the_other(*arguments, **options):
        monkeypatch.setattr(os, "unlink", unlink)
        unlink(*arguments, **options)
        unlink(*arguments, **options)

    monkeypatch.setattr(os, "unlink", unlink_after_the_other)
    Storage(str(tmp_path)).delete("job", "missing")
    assert not (tmp_path / "job").exists()
