import subprocess
import sys


def test_starting_imports_nothing_slow():
    code = "import sys, megatune_cli.main; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "sqlalchemy", "fastapi", "celery", "pydantic"}
