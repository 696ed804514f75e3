"""Random streams, each of which is named by a key such as (seed, round, client, purpose).

No stream depends on how many others were drawn before it.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*key: object) -> int:
    """Return a 62-bit seed that depends on the key's text alone."""
    text = "\x1f".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2


def rng(*key: object) -> np.random.Generator:
    """Return a generator at the start of the stream that this key names."""
    return np.random.default_rng(seed_of(*key))


def seed_globals(*key: object, device: torch.device | None = None) -> None:
    """Seed the global generators of torch, NumPy and Python, which users' code draws from."""
    seed = seed_of(*key)
    for generator in torch_generators(device):
        generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def seeded(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for a block, and put them back afterwards."""
    torch_states = {generator: generator.get_state() for generator in torch_generators(device)}
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    seed_globals(*key, device=device)
    try:
        yield
    finally:
        for generator, state in torch_states.items():
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def torch_generators(device: torch.device | None) -> set[torch.Generator]:
    """Return torch's global generators for the CPU and for this device."""
    return {torch.default_generator, default_generator(device)}


def default_generator(device: torch.device | None) -> torch.Generator:
    """Return the global generator from which torch draws on this device."""
    if device is None or device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[device.index or 0]
