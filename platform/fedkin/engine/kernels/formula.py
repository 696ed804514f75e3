"""One elementwise formula over a few tensors, computed in one sweep over memory."""

from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

MAX_ARRAYS = 4


def _memory_layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def sweep(formula: str, arrays: list[Tensor], numbers: list[float]) -> Tensor | None:
    """Evaluate a formula for each element.

    Args:
        formula: An expression in C, where `X(i)` is an element of `arrays[i]` and `c[i]` is
            `numbers[i]`.
        arrays: The tensors.
        numbers: The constants.

    Returns:
        A new tensor, or None where torch must serve, as when the arrays lie differently in memory.
    """
    result = torch.empty_like(arrays[0])
    layout = _memory_layout(result)
    if len(arrays) > MAX_ARRAYS or any(_memory_layout(x) != layout for x in arrays):
        return None
    kernel = native.kernel("formula", arrays, FORMULA=formula)
    if kernel is None:
        return None
    operands = [native.Strided(x) for x in arrays]
    unused = [None] * (MAX_ARRAYS - len(arrays))
    kernel(native.Strided(result), result.numel(), result.new_tensor(numbers), *operands, *unused)
    return result
