"""How large a file's parts may be. Each limit is far above real data, and keeps memory and time bounded."""

MAX_ROW_CHARS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000  # each reply renders its whole history, so a conversation's cost is quadratic
MAX_RENDERED_CHARS = 4 * MAX_ROW_CHARS  # a template that rewrites history repeats it for each reply
MAX_BLANK_LINES = 1_000_000  # in a row

ROW_TOO_LONG = f"longer than the limit of {MAX_ROW_CHARS:,} characters a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"

_ALWAYS_UNPACKED_BYTES = 2 * 2**30
_MAX_PACKING_RATIO = 100


def unpacked_limit(packed_bytes: int) -> int:
    return max(_ALWAYS_UNPACKED_BYTES, _MAX_PACKING_RATIO * packed_bytes)
