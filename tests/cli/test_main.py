import re
import subprocess
import sys

from typer.main import get_command

from megatune_cli.main import app
from testkit.processes import ROOT


def test_starting_imports_nothing_slow():
    code = "import sys, megatune_cli.main; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "sqlalchemy", "fastapi", "celery", "pydantic"}


def test_the_manual_names_only_flags_that_exist():
    def flags_of(command):
        own = {flag for parameter in command.params for flag in parameter.opts}
        return own.union(*map(flags_of, getattr(command, "commands", {}).values()))

    named = set(re.findall(r"--[a-z][a-z-]*", (ROOT / "docs/cli.md").read_text()))
    assert named - flags_of(get_command(app)) == {"--help"}
