"""Random streams, each named by a key such as (seed, round, client, purpose) and never by a call counter."""

import hashlib
import random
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
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, which users' code draws from, and put them back."""
    seed, generators = seed_of(*key), {torch.default_generator, default_generator(device)}
    states, numpys, pythons = [g.get_state() for g in generators], np.random.get_state(), random.getstate()
    for generator in generators:
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
        np.random.set_state(numpys)
        random.setstate(pythons)


def default_generator(device: torch.device | None) -> torch.Generator:
    if device is None or device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[device.index or 0]
