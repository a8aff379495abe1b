"""How large a grader and its texts may be. Each limit is far above real use, and keeps memory and time bounded."""

# On the grader itself. `check_grader_size` holds new requests to these, and a stored job resumes without them.
MAX_PARTS = 100
MAX_VARIABLES = 1_000
MAX_GRADER_CHARS = 1_000_000
MAX_INPUT_ENTRIES = 1_000  # the messages and content parts that judges are given

# On a formula and on a judge's answers. `parse_grader` checks these, so they hold for stored jobs too.
MAX_FORMULA_CHARS, MAX_FORMULA_DEPTH = 2000, 100
MAX_LABELS, MAX_LABEL_CHARS = 256, 200
MAX_SCORE = 10**9  # either way from 0

# On the grading of one reply. A reply that exceeds one fails, and the others are graded as usual.
MAX_TEXT_CHARS = 2_000_000  # one template, filled in
MAX_READ_CHARS = 16_000_000  # the variables of all the parts of a multi
MAX_ALIGNED_PAIRS = 10**10  # the product of two lengths, for a metric that aligns the texts
MAX_VALUE_NESTING = 128  # an item holds a row's JSON, and the JSON inside that row's strings
