"""How large a file's parts may be. Each limit is far above real data, and keeps memory and time bounded."""

MAX_ROW_CHARS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000
MAX_RENDERED_CHARS = 4 * MAX_ROW_CHARS  # a template that rewrites history repeats it for each reply
RENDERING_BYTES = 2**30  # of memory, for a chat template to render one conversation
MAX_BLANK_LINES = 1_000_000  # one after another
MAX_COLUMNS = 16_384  # as many as Excel has
MAX_COLUMN_NAME_CHARS = 4_000  # a table writes a name once, and every row carries it
MAX_REPEATED_EXAMPLES = 50_000_000  # what repeats may add to an epoch. Each takes about 24 bytes of memory

ROW_TOO_LONG = f"longer than the limit of {MAX_ROW_CHARS:,} characters a row"
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"

_ALWAYS_UNPACKED_BYTES = 2 * 2**30
_MAX_PACKING_RATIO = 100
_ALWAYS_UNPACKED_XML_BYTES = 8 * 2**20  # XML is read a hundred times slower than gzip unpacks

_LEAST_DECODING_MEMORY = 128 * 2**20
_PAGE_COPIES = 6  # as stored, decompressed, in a dictionary, in a batch, as Python's values, and pickled
_MAX_PAGE_RATIO = 1_000
_MAX_MEMORY_RATIO = 10


def rendering_seconds(messages: int) -> float:
    """The CPU time for one conversation. A real template takes under a thousandth of it, unless it is quadratic."""
    return 2 + messages / 50


def unpacked_limit(packed_bytes: int) -> int:
    return max(_ALWAYS_UNPACKED_BYTES, _MAX_PACKING_RATIO * packed_bytes)


def workbook_limit(packed_bytes: int) -> int:
    return max(_ALWAYS_UNPACKED_XML_BYTES, _MAX_PACKING_RATIO * packed_bytes)


def decoding_memory_limit(packed_bytes: int, group_bytes: int) -> int:
    """The memory for decoding a file. Its largest row group may be one Parquet page, which is unpacked whole."""
    page_bytes = max(0, min(group_bytes, _MAX_PAGE_RATIO * packed_bytes))  # the footer may claim any size
    ceiling = max(_ALWAYS_UNPACKED_BYTES, _MAX_MEMORY_RATIO * packed_bytes)
    return min(_LEAST_DECODING_MEMORY + _PAGE_COPIES * page_bytes, ceiling)
