"""Which sequence comes at a position. It is all arithmetic, so seeking costs the same anywhere in a run."""

import hashlib
from collections.abc import Sequence

_ROUNDS = 8


def permute(index: int, n: int, key: str) -> int:
    """Where the permutation of range(n) that `key` picks sends `index`.

    A Feistel network permutes a power of four; applying it again until the result is below n permutes range(n).
    """
    half = max(2, ((n - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        index = left << half | right
        if index < n:
            return index


def interleave(position: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source whose turn it is, and how many turns it has had. Each sum(weights) turns give each its weight."""
    rest = sum(weights)
    for source, weight in enumerate(weights):
        turns = position * weight // rest
        if (position + 1) * weight // rest > turns:
            return source, turns
        position, rest = position - turns, rest - weight
    raise AssertionError("the last source takes every turn that is left")
