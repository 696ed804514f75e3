"""Products of a few rows with a large matrix for each client. Memory bounds them, and BLAS would repack the matrix."""

import torch
from torch import Tensor

from fedkin.engine.kernels import native

LARGE_MATRIX, FEW_ROWS = 1 << 16, 32


def block(count: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if count % size == 0)


def _suits(rows: Tensor, matrix: Tensor) -> bool:
    _, outputs, inputs = matrix.shape
    regular = (
        inputs % 16 == outputs % 4 == 0 and matrix.is_contiguous() and matrix.dtype == rows.dtype
    )
    return (
        regular
        and outputs * inputs >= LARGE_MATRIX
        and rows.shape[1] <= FEW_ROWS
        and block(rows.shape[1], 5) > 3
    )


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """x [clients, rows, in] times the transpose of weight [clients, out, in], outside autograd."""
    (width, rows, inputs), outputs = x.shape, weight.shape[1]
    if kernel := _suits(x, weight) and native.kernel(
        "dots", [x, weight], ROWS=rows, K=inputs, N=outputs, TILE=block(rows, 5)
    ):
        y = x.new_empty(width, rows, outputs)
        kernel(y, x.contiguous(), weight, width)
        return y
    return torch.bmm(x, weight.mT)


def _accumulator(a: Tensor, columns: int) -> native.Kernel | None:
    _, m, r = a.shape
    return native.kernel("accumulate", [a], M=m, R=r, K=columns, MB=block(m, 10), RB=block(r, 10))


def backward(delta: Tensor, weight: Tensor) -> Tensor:
    """delta [clients, rows, out] times weight."""
    if kernel := _suits(delta, weight) and _accumulator(delta, weight.shape[2]):
        below = delta.new_zeros(*delta.shape[:2], weight.shape[2])
        kernel(below, delta.contiguous(), weight, len(delta))
        return below
    return torch.bmm(delta, weight)


def descend(weight: Tensor, x: Tensor, delta: Tensor, lr: float, keep: float) -> None:
    """weight ← keep·weight − lr·deltaᵀ·x, in place."""
    if kernel := keep == 1 and _suits(x, weight) and _accumulator(delta.mT, weight.shape[2]):
        kernel(weight, (delta * -lr).mT.contiguous(), x.contiguous(), len(x))
    elif x.shape[1] <= FEW_ROWS:
        weight.baddbmm_(delta.mT, x, beta=keep, alpha=-lr)
    else:  # BLAS may add the rows to the weight one by one, and each would be lost in its rounding
        (weight if keep == 1 else weight.mul_(keep)).add_(torch.bmm(delta.mT, x), alpha=-lr)
