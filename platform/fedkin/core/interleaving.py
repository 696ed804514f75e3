"""Lets coroutines take turns in one thread, each with the global settings that it would have alone."""

import random
import types
from collections.abc import Coroutine, Generator
from typing import Any

import numpy as np
import torch

from fedkin.core import seeding

Work = Coroutine[Any, Any, Any]


async def as_if_alone(work: Work, key: tuple[object, ...], device: torch.device) -> Any:
    """Run a coroutine with global generators that are seeded by `key`, and with a grad mode of its own.

    The generators are left changed, so the caller puts them back once all coroutines have ended.
    """
    try:
        return await _stepped(work, key, device)
    finally:
        with torch.enable_grad():  # an unfinished `no_grad` block changes the mode as it closes
            work.close()


@types.coroutine
def _stepped(work: Work, key: tuple[object, ...], device: torch.device) -> Generator[Any, Any, Any]:
    seeding.seed_globals(*key, device=device)
    generators = seeding.torch_generators(device)
    with_grad = True
    answer = None
    while True:
        with torch.set_grad_enabled(with_grad):
            try:
                request = work.send(answer)
            except StopIteration as end:
                return end.value
            with_grad = torch.is_grad_enabled()

        # Saving NumPy's and Python's states is slow, so each stream goes on from a seed that it draws itself.
        torch_states = {generator: generator.get_state() for generator in generators}
        numpy_seed = int(np.random.random() * 2**32)
        python_seed = random.getrandbits(64)

        answer = yield request

        for generator, state in torch_states.items():
            generator.set_state(state)
        np.random.seed(numpy_seed)
        random.seed(python_seed)
