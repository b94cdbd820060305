"""What decides the random rounding of 8 and 4 bits: a tensor's name, and the number of the round.

Buckets and lanes have no say, so a run repeats however it is tuned.
"""

from __future__ import annotations

import hashlib


def of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8], "little")


def in_round(noise: int, number: int) -> int:
    """The core counts up from it by one for each block, so rounds lie far apart."""
    return (noise + number * 0xD1342543DE82EF95) % 2**64
