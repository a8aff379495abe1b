"""The warnings about several files. What holds for a thousand shards is said once."""

from collections import defaultdict
from collections.abc import Sequence

from megatune_engine.data.findings import Findings, counted

_MOST_OF_A_KIND = 12


def warnings_of(files: Sequence[Findings]) -> tuple[str, ...]:
    if len(files) == 1:
        return files[0].warnings()
    with_text, with_remark = defaultdict(list), defaultdict(list)
    for file in files:
        for text in file.file_warnings:
            with_text[text].append(file)
        for remark in file.remark_counts:
            with_remark[remark].append(file)
    about_files = [f"{_names(group)}: {text}" for text, group in with_text.items()]
    about_rows = [f"{_names(group)}: {_counted(remark, group)}" for remark, group in with_remark.items()]
    return (*_first_few(about_files, "files"), *_first_few(about_rows, "rows"))


def _counted(remark: str, files: Sequence[Findings]) -> str:
    places = [
        f"{file.file_name} {place}" if len(files) > 1 else place
        for file in files
        for place in file.places_of(remark)
    ]
    return counted(remark, sum(file.remark_counts[remark] for file in files), places)


def _names(files: Sequence[Findings]) -> str:
    if len(files) <= 2:
        return " and ".join(file.file_name for file in files)
    return f"{files[0].file_name} and {len(files) - 1:,} more files"


def _first_few(warnings: list[str], subject: str) -> list[str]:
    if (hidden := len(warnings) - _MOST_OF_A_KIND) <= 1:
        return warnings
    more = (
        f"{hidden:,} more warnings about {subject} are not shown. Preview a file alone to see all of its own."
    )
    return [*warnings[:_MOST_OF_A_KIND], more]
