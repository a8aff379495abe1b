"""Conversions, run in this process."""

from megatune_engine.exporting.conversion import convert
from megatune_engine.exporting.spec import ConversionSpec
from megatune_engine.spec import ModelSource
from tests.engine.jobs import Run


def run_conversion(base, folder, format, adapter=None, **options):
    run, source = Run(), ModelSource(location=str(base), adapter=adapter)
    convert(ConversionSpec(model=source, format=format, **options), folder=folder, report=run.reports.append)
    return run


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
