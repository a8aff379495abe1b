"""Plain text: one running document, cut into passages so that a step can take a few of them."""

from collections.abc import Iterator

from megatune_engine.data.formats.source import Record, Source

_PASSAGE_CHARS = 4_000
_BREAKS = ("\n\n", "\n", " ")  # best first


def read_plain_text(source: Source) -> Iterator[Record]:
    line = 1
    pending = ""
    with source.text() as text:
        while more := text.read(_PASSAGE_CHARS):
            pending += more
            while len(pending.strip()) > _PASSAGE_CHARS or len(pending) > 4 * _PASSAGE_CHARS:
                end = _passage_end(pending)
                passage, pending = pending[:end], pending[end:]
                if not passage.isspace():
                    yield _record(line, passage, continues=True)
                line += passage.count("\n")
    if pending.strip():
        yield _record(line, pending.rstrip(), continues=False)


def _passage_end(text: str) -> int:
    for mark in _BREAKS:
        if (start := text.rfind(mark, _PASSAGE_CHARS // 2, _PASSAGE_CHARS)) >= 0:
            return start if mark == " " else start + len(mark)  # a space belongs to the next word
    return _PASSAGE_CHARS


def _record(line: int, passage: str, *, continues: bool) -> Record:
    text = passage.lstrip("\n")
    return Record(f"line {line + len(passage) - len(text)}", {"text": text}, continues)
