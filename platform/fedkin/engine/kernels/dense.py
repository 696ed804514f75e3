"""Stacked dense layers and embeddings. Under plain SGD their weight's gradient is never formed."""

from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native, skinny_product
from fedkin.engine.kernels.skinny_product import block_size
from fedkin.engine.torch_internals import HAS_ONEDNN, onednn_linear

SMALL_GRAM = 1 << 13
"""The size of a Gram matrix up to which the C kernel beats BLAS. It lies on the kernel's stack."""


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x [..., in] times the transpose of weight [out, in], outside autograd.

    oneDNN uses AVX-512 on every processor that has it, where MKL does so only on Intel's.
    """
    if HAS_ONEDNN and x.device.type == "cpu" and x.dtype == torch.float32:
        return onednn_linear(x, weight)
    return x @ weight.T.to(x.dtype)


class Dense:
    """Each client's matrix, which is updated inside the product that would give its gradient.

    In a step, the layer is called once or more. The trainer then takes the gradient at each of
    `outputs`, and passes those to `descend`.

    Attributes:
        weight: The matrices, [clients, out, in].
        inputs: The input of each call in the current step.
        outputs: The output of each call in the current step.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the first clients' layers to x [clients, rows, in], with bias [clients, out]."""
        y = self._apply(x)
        if bias is not None:
            y.add_(bias.unsqueeze(1))
        if torch.is_grad_enabled():
            self.inputs.append(x.detach())
            self.outputs.append(y.requires_grad_())
        return y

    def descend(self, output_gradients: list[Tensor | None], lr: float, keep: float) -> bool:
        """Apply W ← keep·W − lr·gradient, and say whether any gradient reached the matrix.

        If none did, the matrix stays as it is, as in torch's optimisers.
        """
        has_moved = False
        for x, grad_y in zip(self.inputs, output_gradients):
            if grad_y is not None:
                self._update(x, grad_y, lr, 1.0 if has_moved else keep)
                has_moved = True
        self.inputs = []
        self.outputs = []
        return has_moved

    def _apply(self, x: Tensor) -> Tensor:
        return PerClientProduct.apply(x, self.weight[: len(x)])

    def _update(self, x: Tensor, grad_y: Tensor, lr: float, keep: float) -> None:
        skinny_product.descend(self.weight[: len(x)], x.float(), grad_y.float(), lr, keep)


class EmbeddingTable(Dense):
    """Each client's embedding, [clients, entries, width], which is updated only where it was read.

    It is called with positions among the entries of all clients together.
    """

    def _apply(self, x: Tensor) -> Tensor:
        return torch.embedding(self.weight.flatten(0, 1), x)

    def _update(self, x: Tensor, grad_y: Tensor, lr: float, keep: float) -> None:
        # Each entry's gradients are summed first. Added singly, they would be lost in rounding.
        entries, entry_of_token = x.flatten().unique(return_inverse=True)
        sums = grad_y.new_zeros(len(entries), grad_y.shape[-1])
        sums.index_add_(0, entry_of_token, grad_y.flatten(0, -2))
        weight = self.weight[: len(x)]
        if keep != 1:
            weight.mul_(keep)
        weight.flatten(0, 1).index_add_(0, entries, sums, alpha=-lr)


class LowRank(Dense):
    """The matrix that all clients started from, plus each client's updates: W_i = W + U_iᵀ·X_i.

    The shared part is then one large product over all clients, which runs near the processor's
    peak. Each row that a client trains on adds one to the rank of its update.

    Attributes:
        weight: W, [out, in].
        past_inputs: X, the inputs of all steps so far, [clients, rank, in].
        past_updates: U, the gradients at their outputs times −lr, [clients, rank, out].
        ranks: How many of those rows each client has filled.
    """

    def __init__(self, shared: Tensor, width: int, rank: int) -> None:
        super().__init__(shared)
        self.past_inputs = shared.new_empty(width, rank, shared.shape[1])
        self.past_updates = shared.new_empty(width, rank, shared.shape[0])
        self.ranks = [0] * width

    @staticmethod
    def pays(shape: torch.Size, rank: int) -> bool:
        """Say whether factors of this rank are clearly smaller than a matrix of this shape."""
        return rank * sum(shape) <= 0.75 * shape.numel()

    def _apply(self, x: Tensor) -> Tensor:
        rank = self.ranks[0]
        return _LowRankProduct.apply(x, self.weight, self.past_inputs, self.past_updates, rank)

    def _update(self, x: Tensor, grad_y: Tensor, lr: float, keep: float) -> None:
        width = len(x)
        start = self.ranks[0]
        end = start + x.shape[1]
        self.past_inputs[:width, start:end] = x
        torch.mul(grad_y, -lr, out=self.past_updates[:width, start:end])
        self.ranks[:width] = [end] * width

    def close(self) -> None:
        """Once training has ended, zero the rows of the steps that shorter clients never took."""
        for slot, rank in enumerate(self.ranks):
            if rank < self.past_inputs.shape[1]:
                self.past_inputs[slot, rank:] = 0
                self.past_updates[slot, rank:] = 0

    def bounds(self) -> Tensor:
        """Return for each client a number that is larger than any element of its update."""
        input_norms = self.past_inputs.flatten(1).norm(dim=1)
        update_norms = self.past_updates.flatten(1).norm(dim=1)
        return input_norms * update_norms * 2

    def weighted_sum(self, factors: Tensor) -> Tensor:
        """Return the sum [out, in] of the clients' matrices, each times its factor."""
        updates = (self.past_updates * factors[:, None, None]).flatten(0, 1)
        total = product(updates.T, self.past_inputs.flatten(0, 1).T)
        return total.add_(self.weight, alpha=float(factors.sum()))

    def matrix_of(self, slot: int) -> Tensor:
        """Return one client's matrix, [out, in]."""
        rank = self.ranks[slot]
        if not rank:
            return self.weight
        update = product(self.past_updates[slot, :rank].T, self.past_inputs[slot, :rank].T)
        return update.add_(self.weight)


class _LowRankProduct(torch.autograd.Function):
    """The product with a `LowRank` matrix, which has a gradient for x alone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, past_inputs: Tensor, past_updates: Tensor, rank: int
    ) -> Tensor:
        ctx.transposed = (weight.mT, past_updates, past_inputs, rank)
        return _low_rank_product(x, weight, past_inputs, past_updates, rank).detach()

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        return _low_rank_product(grad_y.contiguous(), *ctx.transposed), None, None, None, None


class PerClientProduct(torch.autograd.Function):
    """Computes x·Wᵀ for each client.

    Autograd's own gradient of W would be transposed in memory, and slow to apply.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        """Return x [clients, rows, in] times the transpose of weight [clients, out, in]."""
        ctx.save_for_backward(x, weight)
        return skinny_product.forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of x and of the weight, where they are needed."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad
        grad_y = grad_y.contiguous().float()
        grad_x = skinny_product.backward(grad_y, weight) if needs_x else None
        grad_weight = torch.bmm(grad_y.mT, x.float()) if needs_weight else None
        return grad_x, grad_weight


def _low_rank_product(x: Tensor, weight: Tensor, left: Tensor, right: Tensor, rank: int) -> Tensor:
    """Return x·weightᵀ + (x·leftᵀ)·right, with the first `rank` rows of each client's factors."""
    y = product(x, weight)
    if not rank:
        return y
    width, rows, inputs = x.shape
    outputs = y.shape[2]
    tile = block_size(rows, 5)
    if min(inputs, outputs) >= 16 and rank % tile == 0 and rank * rows <= SMALL_GRAM:
        sizes = {"ROWS": rows, "K": inputs, "N": outputs, "TILE": tile}
        kernel = native.kernel("low_rank", [x, left, right], **sizes, BLOCK=block_size(rows, 12))
        if kernel:
            y = y.contiguous()
            kernel(y, x.contiguous(), left, right, width, rank, left.shape[1])
            return y
    return y.baddbmm_(torch.bmm(x, left[:width, :rank].mT), right[:width, :rank])
