"""Stacked dense layers. Under plain SGD their weight gradient is never formed."""

import platform
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native, skinny_product

SMALL_GRAM = 1 << 13  # elements up to which the C kernel beats BLAS; they lie on its stack
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [rows, in] times the transpose of weight [out, in], outside autograd.

    oneDNN uses AVX-512 on every processor that has it, where MKL does so only on Intel's.
    """
    if _ONEDNN and x.device.type == "cpu" and x.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T.to(x.dtype)


class Dense:
    """Every client's own matrix, [clients, out, in], updated inside the product that would give its gradient."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """x is [clients, rows, in]. The trainer takes the gradient at each of `outputs`, and passes it to `descend`."""
        y = self._apply(x, bias)
        if torch.is_grad_enabled():
            self.inputs.append(x.detach())
            self.outputs.append(y.requires_grad_())
        return y

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = OwnProduct.apply(x, self.weight[: len(x)])
        return y if bias is None else y.add_(bias.unsqueeze(1))

    def descend(self, deltas: list[Tensor | None], lr: float, keep: float) -> bool:
        """W ← keep·W − lr·δᵀx. As in torch's optimisers, a matrix that no gradient reached stays; that gives False."""
        for x, delta in zip(self.inputs, deltas):
            if delta is not None:
                self._update(x, delta, lr, keep)
                keep = 1.0
        self.inputs, self.outputs = [], []
        return any(delta is not None for delta in deltas)

    def _update(self, x: Tensor, delta: Tensor, lr: float, keep: float) -> None:
        skinny_product.descend(self.weight[: len(x)], x.float(), delta.float(), lr, keep)


class Table(Dense):
    """Every client's own embeddings, [clients, entries, width]. It is called with places in all tables together."""

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.embedding(self.weight.flatten(0, 1), x)

    def _update(self, x: Tensor, delta: Tensor, lr: float, keep: float) -> None:
        entries, places = x.flatten().unique(
            return_inverse=True
        )  # added singly, small steps would be lost in rounding
        sums = delta.new_zeros(len(entries), delta.shape[-1]).index_add_(
            0, places, delta.flatten(0, -2)
        )
        own = self.weight[: len(x)]
        (own if keep == 1 else own.mul_(keep)).flatten(0, 1).index_add_(0, entries, sums, alpha=-lr)


class LowRank(Dense):
    """The matrix that all clients started from, [out, in], plus each client's few updates: W_i = W + U_iᵀ·X_i.

    The shared part is then one large product over all clients, which runs near the processor's peak.
    """

    def __init__(self, shared: Tensor, width: int, rank: int) -> None:
        super().__init__(shared)
        self.seen = shared.new_empty(width, rank, shared.shape[1])
        self.steps = shared.new_empty(width, rank, shared.shape[0])
        self.ranks = [0] * width

    @staticmethod
    def pays(shape: torch.Size, rank: int) -> bool:
        return rank * sum(shape) <= 0.75 * shape.numel()

    def _apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _Product.apply(x, self.weight, self.seen, self.steps, self.ranks[0])
        return y if bias is None else y.add_(bias.unsqueeze(1))

    def _update(self, x: Tensor, delta: Tensor, lr: float, keep: float) -> None:
        width, rank = len(x), self.ranks[0] + x.shape[1]
        self.seen[:width, self.ranks[0] : rank] = x
        torch.mul(delta, -lr, out=self.steps[:width, self.ranks[0] : rank])
        self.ranks[:width] = [rank] * width

    def close(self) -> None:
        """Blank the places of the steps that shorter clients never took."""
        for slot, rank in enumerate(self.ranks):
            if rank < self.seen.shape[1]:
                self.seen[slot, rank:] = self.steps[slot, rank:] = 0

    def bounds(self) -> Tensor:
        """For each client, more than any element of its update."""
        return self.seen.flatten(1).norm(dim=1) * self.steps.flatten(1).norm(dim=1) * 2

    def weighted_sum(self, factors: Tensor) -> Tensor:
        steps = (self.steps * factors[:, None, None]).flatten(0, 1)
        return product(steps.T, self.seen.flatten(0, 1).T).add_(
            self.weight, alpha=float(factors.sum())
        )

    def of(self, slot: int) -> Tensor:
        """One client's matrix."""
        rank = self.ranks[slot]
        if not rank:
            return self.weight
        return product(self.steps[slot, :rank].T, self.seen[slot, :rank].T).add_(self.weight)


class _Product(torch.autograd.Function):
    """`product`, plus a low-rank term, with a gradient for x alone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, seen: Tensor, steps: Tensor, rank: int
    ) -> Tensor:
        ctx.transposed = weight.mT, steps, seen, rank
        return _products(x, weight, seen, steps, rank).detach()

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        return _products(delta.contiguous(), *ctx.transposed), None, None, None, None


class OwnProduct(torch.autograd.Function):
    """x·Wᵀ for each client. Autograd's own gradient of W would be transposed in memory, and slow to apply."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return skinny_product.forward(x, weight)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), delta = ctx.saved_tensors, delta.contiguous().float()
        below = skinny_product.backward(delta, weight) if ctx.needs_input_grad[0] else None
        return below, torch.bmm(delta.mT, x.float()) if ctx.needs_input_grad[1] else None


def _products(x: Tensor, weight: Tensor, left: Tensor, right: Tensor, rank: int) -> Tensor:
    """x·weightᵀ + (x·leftᵀ)·right, over the first `rank` rows of each client's `left` and `right`."""
    y = product(x, weight)
    if not rank:
        return y
    (width, rows, inputs), outputs = x.shape, y.shape[2]
    tile, block = skinny_product.block(rows, 5), skinny_product.block(rows, 12)
    fits = min(inputs, outputs) >= 16 and rank % tile == 0 and rank * rows <= SMALL_GRAM
    if kernel := fits and native.kernel(
        "low_rank", [x, left, right], ROWS=rows, K=inputs, N=outputs, TILE=tile, BLOCK=block
    ):
        y = y.contiguous()
        kernel(y, x.contiguous(), left, right, width, rank, left.shape[1])
        return y
    return y.baddbmm_(torch.bmm(x, left[:width, :rank].mT), right[:width, :rank])
