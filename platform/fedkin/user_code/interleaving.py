"""Lets coroutines take turns in one thread, each with the global settings that it would have alone."""

import random
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch

from fedkin.core import seeding

Job = Coroutine[Any, Any, Any]


@contextmanager
def usual_torch_modes() -> Iterator[None]:
    """Run a block as a new process would, whatever modes its caller has set, and keep the block's modes inside it."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def as_if_alone(work: Job, key: tuple[object, ...], device: torch.device) -> Job:
    """Run a coroutine with global generators that are seeded by `key`, and with torch's modes kept to itself.

    The generators are left changed, so the caller puts them back once all coroutines have ended.
    """
    steps = _closing(work, key, device)
    next(
        steps
    )  # from here on, closing it closes `work`, even if another client's error means that it never begins
    return cast(Job, steps)


def _closing(work: Job, key: tuple[object, ...], device: torch.device) -> Generator[Any, Any, Any]:
    try:
        yield
        return (yield from _stepped(work, key, device))
    finally:
        with torch.enable_grad():  # an unfinished `no_grad` block changes the mode as it closes
            work.close()


def _stepped(work: Job, key: tuple[object, ...], device: torch.device) -> Generator[Any, Any, Any]:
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

        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(device.type):
            with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
                answer = yield request
        else:
            answer = yield request

        for generator, state in torch_states.items():
            generator.set_state(state)
        np.random.seed(numpy_seed)
        random.seed(python_seed)
