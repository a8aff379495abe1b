"""From a user's file to the token rows that a job trains on.

A row of the file goes through these stages, which `corpus.py` joins:

1. `formats/` reads the bytes as `Record`s, each a dict of fields.
2. `layouts/` finds the prompt and the reply among those fields, with `fields/` and `messages/`, and gives an `Entry`.
3. `tokenizing/` renders the entry with `rendering/`, fits it into `max_seq_len`, and gives an `Example`.
4. `mixture.py` holds examples out and repeats them, which gives a `Dataset`. `order.py` shuffles it for each epoch.

Each stage reports errors and warnings to a `Findings`.
"""
