"""DP-SGD's noise from the system's entropy. torch's own generator keeps 32 bits of a seed, which can be searched."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def normal(count: int) -> Tensor:
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))


class SystemNoise(TorchFunctionMode):
    """While it is entered, it serves each `normal_` that brings a generator of its own, as DP-SGD's does."""

    draws = 0

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.normal_ or not (kwargs or {}).get("generator"):
            return function(*args, **kwargs or {})
        (tensor, mean, deviation), self.draws = args, self.draws + 1
        return tensor.copy_(mean + deviation * normal(tensor.numel()).view(tensor.shape))
