"""Lets coroutines take turns in one thread, each with the global state that it would have alone."""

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
    """Run a block in the modes of a new process, and give the caller its own modes back after."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def as_if_alone(work: Job, key: tuple[object, ...], device: torch.device) -> Job:
    """Wrap a coroutine so that it has the global generators and torch's modes to itself.

    The generators are left changed, so the caller puts them back once all coroutines have ended.

    Args:
        work: The coroutine, not yet started.
        key: What its generators are seeded from.
        device: The device whose generator and autocast mode are switched too.
    """
    steps = _closing(work, key, device)
    # From here on, closing it closes `work`, even if another client's error means it never begins.
    next(steps)
    return cast(Job, steps)


def _closing(work: Job, key: tuple[object, ...], device: torch.device) -> Generator[Any, Any, Any]:
    try:
        yield
        return (yield from _stepped(work, key, device))
    finally:
        with torch.enable_grad():  # an unfinished `no_grad` block changes the mode as it closes
            work.close()


def _stepped(work: Job, key: tuple[object, ...], device: torch.device) -> Generator[Any, Any, Any]:
    """Pass on each of a coroutine's requests, and restore its global state before it goes on."""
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

        # Saving NumPy's and Python's states is slow, so each goes on from a seed that it draws.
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
