"""Products of a few rows with a large matrix, for each client and outside autograd.

Their speed is bound by memory, and BLAS would spend most of the time repacking the matrix.
"""

import torch
from torch import Tensor

from fedkin.engine.kernels import native

LARGE_MATRIX = 1 << 16
FEW_ROWS = 32


def block_size(count: int, limit: int) -> int:
    """Return the largest divisor of `count` that is at most `limit`."""
    return max(size for size in range(1, limit + 1) if count % size == 0)


def _suits(rows: Tensor, matrix: Tensor) -> bool:
    _, outputs, inputs = matrix.shape
    count = rows.shape[1]
    return (
        outputs * inputs >= LARGE_MATRIX
        and inputs % 16 == 0
        and outputs % 4 == 0
        and matrix.is_contiguous()
        and matrix.dtype == rows.dtype
        and count <= FEW_ROWS
        and block_size(count, 5) > 3
    )


def _accumulator(a: Tensor, columns: int) -> native.Kernel | None:
    """Return the kernel for c += a·b, where b and c have so many columns."""
    _, m, r = a.shape
    blocks = {"MB": block_size(m, 10), "RB": block_size(r, 10)}
    return native.kernel("accumulate", [a], M=m, R=r, K=columns, **blocks)


def forward(x: Tensor, weight: Tensor) -> Tensor:
    """Return x [clients, rows, in] times the transpose of weight [clients, out, in]."""
    if _suits(x, weight):
        clients, rows, inputs = x.shape
        outputs = weight.shape[1]
        tile = block_size(rows, 5)
        kernel = native.kernel("dots", [x, weight], ROWS=rows, K=inputs, N=outputs, TILE=tile)
        if kernel:
            y = x.new_empty(clients, rows, outputs)
            kernel(y, x.contiguous(), weight, clients)
            return y
    return torch.bmm(x, weight.mT)


def backward(grad_y: Tensor, weight: Tensor) -> Tensor:
    """Return grad_y [clients, rows, out] times weight [clients, out, in]."""
    kernel = _accumulator(grad_y, weight.shape[2]) if _suits(grad_y, weight) else None
    if kernel is None:
        return torch.bmm(grad_y, weight)
    grad_x = grad_y.new_zeros(*grad_y.shape[:2], weight.shape[2])
    kernel(grad_x, grad_y.contiguous(), weight, len(grad_y))
    return grad_x


def descend(weight: Tensor, x: Tensor, grad_y: Tensor, lr: float, keep: float) -> None:
    """Apply weight ← keep·weight − lr·grad_yᵀ·x to each client's matrix, in place."""
    kernel = _accumulator(grad_y.mT, weight.shape[2]) if keep == 1 and _suits(x, weight) else None
    if kernel:
        kernel(weight, (grad_y * -lr).mT.contiguous(), x.contiguous(), len(x))
    elif x.shape[1] <= FEW_ROWS:
        weight.baddbmm_(grad_y.mT, x, beta=keep, alpha=-lr)
    else:
        # BLAS may add the rows to the weight one by one, and each would be lost in its rounding.
        if keep != 1:
            weight.mul_(keep)
        weight.add_(torch.bmm(grad_y.mT, x), alpha=-lr)
