"""Randomness is derived, never carried: nothing needs saving for a resumed job to draw the same numbers."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed for one purpose, as in `derive_seed(job_seed, "shuffle", epoch)`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
