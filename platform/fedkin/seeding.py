"""Random streams, each named by a key such as (seed, round, client, purpose) and never by a call counter."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*key: object) -> int:
    """A 62-bit seed that depends on the key's text alone."""
    text = "\x1f".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2


def rng(*key: object) -> np.random.Generator:
    return np.random.default_rng(seed_of(*key))


@contextmanager
def seeded_torch(*key: object) -> Iterator[None]:
    """Seed torch's global CPU generator, which model factories use, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_of(*key))
        yield
