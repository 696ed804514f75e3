"""Gaussian noise as torch's generator for the CPU gives it, up to rounding and much faster.

Under DP-SGD, torch takes longer to draw a small model's noise than to train it.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fedkin.engine.kernels import native
from fedkin.engine.kernels.masks import GENERATOR_STATE_BYTES


class NormalStreams:
    """The noise of some clients on the CPU.

    Args:
        generators: Each client's generator, which nobody else may use afterwards.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators
        self._states = _states_of(generators)

    def add_to(self, tensors: Sequence[Tensor], deviations: Tensor) -> None:
        """Add noise in place, as `normal_` would draw it for a client's tensors in turn.

        Args:
            tensors: The same kinds of tensor in every call, [clients, ...], for the first clients.
            deviations: The factor on each of those clients' standard normal numbers, [clients].
        """
        kernel = native.kernel("normals", tensors)
        if kernel and _agrees_with_torch(kernel):
            _in_kernel(kernel, self._states, tensors, deviations)
        else:
            _in_torch(self._generators, tensors, deviations)


def _states_of(generators: Sequence[torch.Generator]) -> Tensor:
    return torch.stack([generator.get_state() for generator in generators])


def _in_torch(
    generators: Sequence[torch.Generator], tensors: Sequence[Tensor], deviations: Tensor
) -> None:
    for slot, deviation in enumerate(deviations.tolist()):
        for tensor in tensors:
            noise = torch.empty_like(tensor[slot]).normal_(generator=generators[slot])
            tensor[slot].add_(noise, alpha=deviation)


def _in_kernel(
    kernel: native.Kernel, states: Tensor, tensors: Sequence[Tensor], deviations: Tensor
) -> None:
    clients = len(deviations)
    if clients > len(states) or any(len(tensor) != clients for tensor in tensors):
        raise ValueError("Each client needs a generator, a deviation and a part of each tensor.")
    targets = [(native.address_of(x[0]), x.stride(0), x.numel() // clients) for x in tensors]
    table = native.Indices(torch.tensor(targets))
    kernel(native.Indices(states.view(torch.int64)), deviations, clients, table, len(targets))


@functools.cache
def _agrees_with_torch(kernel: native.Kernel) -> bool:
    """Try the kernel on a few tensors, since some builds of torch draw in another way."""
    generators = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    states = _states_of(generators)
    if states.shape[1] != GENERATOR_STATE_BYTES:
        return False
    sizes = [4096, 3, 37, 16, 2]
    expected, actual = torch.zeros(2, len(generators), sum(sizes))
    deviations = torch.tensor([2.0, -1.0])
    for _ in range(2):
        _in_torch(generators, expected.split(sizes, 1), deviations)
        _in_kernel(kernel, states, actual.split(sizes, 1), deviations)
    return torch.allclose(actual, expected, rtol=0, atol=2e-5)
