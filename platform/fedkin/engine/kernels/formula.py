"""One elementwise formula over a few tensors, in one sweep."""

from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

MOST_ARRAYS = 4


def _arrangement(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def sweep(text: str, arrays: list[Tensor], numbers: list[float]) -> Tensor | None:
    """`text` is C over `X(0)`, `X(1)`, … and `c[0]`, `c[1]`, …. None unless all arrays lie alike in memory."""
    out = torch.empty_like(arrays[0])
    wanted = _arrangement(out)
    if len(arrays) > MOST_ARRAYS or any(_arrangement(x) != wanted for x in arrays):
        return None
    if kernel := native.kernel("formula", arrays, FORMULA=text):
        kernel(
            native.Strided(out),
            out.numel(),
            out.new_tensor(numbers),
            *map(native.Strided, arrays),
            *[None] * (MOST_ARRAYS - len(arrays)),
        )
        return out
    return None
