"""Running the `megatune` command as a user would."""

import json
import os
import shlex
import sys
from dataclasses import dataclass

import pytest

from megatune_cli.display import console
from megatune_cli.main import main
from testkit.processes import Process


@dataclass
class Output:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Terminal:
    def __init__(self, folder, monkeypatch, capsys):
        self._folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        monkeypatch.chdir(folder)
        for name in [name for name in os.environ if name.startswith("MEGATUNE_")]:
            monkeypatch.delenv(name)
        self.set(MEGATUNE_DATA_DIR=folder / "data")
        monkeypatch.setattr(console.out, "width", 200)

    def set(self, **environment):
        for name, value in environment.items():
            self._monkeypatch.setenv(name, str(value))

    def __call__(self, command, *, exits=0):
        """In this process, which is quick, and lets an exception that would be a traceback fail the test."""
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(command))
        output = Output(*self._capsys.readouterr())
        assert ending.value.code == exits, output
        return output

    def process(self, command, *, prints):
        """In a process of its own, which is ready once it has printed `prints`."""
        log = self._folder / f"{command.split()[0]}.log"
        return Process(
            [sys.executable, "-m", "megatune_cli", *shlex.split(command)],
            log,
            lambda: prints in log.read_text(),
        )
