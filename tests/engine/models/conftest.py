import shutil

import pytest

from tests.engine.models.local_hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_model_folder):
    with running_hub(tmp_path, monkeypatch) as server:
        server.first_commit = server.push(tiny_model_folder)
        yield server


@pytest.fixture
def folder(tmp_path, tiny_model_folder):
    return shutil.copytree(tiny_model_folder, tmp_path / "mine")
