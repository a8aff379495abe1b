"""Which Windows code page some bytes are in. They do not say, so this is a guess, and callers report it."""

import re

import charset_normalizer

_WESTERN = "cp1252"
_OTHERS = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"]
_EAST_ASIAN = ["cp932", "gbk", "cp949", "cp950"]

# What other scripts and alphabets turn into when they are read as Western text.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[^\W\d_][¹³¼¾£¥¯¿][^\W\d_]|[ðþý].*[ðþý]|ø[íáì]|[a-z]ì[a-z]")
# Turkish differs from Western in only six letters, too few for the statistics.
_TURKISH = re.compile(r"[a-z]ý[a-zðþ]")
_NOT_TURKISH = re.compile(r"[áíó]")


def guess_code_page(sample: bytes) -> str | None:
    """Statistics misjudge a few accents in English text, so Western wins wherever it reads sensibly."""
    western = sample.decode(_WESTERN, errors="replace")
    if "\ufffd" not in western and not _NOT_WESTERN.search(western):
        return _WESTERN
    if _TURKISH.search(western) and not _NOT_TURKISH.search(western):
        return "cp1254"
    best = charset_normalizer.from_bytes(sample, cp_isolation=[_WESTERN, *_OTHERS, *_EAST_ASIAN]).best()
    return best.encoding if best else None
