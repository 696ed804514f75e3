"""The sum of each client's clipped gradients, from one pass over the rows of a whole stack.

Every row passes as if it were a client with a batch of one, so no row can meet another, and batches
of any lengths need no padding. A row has its own copy of each small tensor, whose gradient is then
that row's. A dense layer's matrix is not copied: the norm of a row's gradient, and the clipped sum,
both follow from the layer's inputs and the gradients at its outputs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.compile.plan import Plan
from fedkin.engine.compile.rules import StackStep
from fedkin.engine.kernels.dense import Dense
from fedkin.engine.kernels.owned_rows import OwnedRows
from fedkin.engine.keyed_masks import KeyedMasks
from fedkin.engine.refusals import UnverifiedStack
from fedkin.engine.requests import Batch
from fedkin.tasks.task import Task


class _OwnersMatrix(Dense):
    """A dense layer that multiplies each row with the matrix of that row's client."""

    def __init__(self, weight: Tensor, rows: OwnedRows) -> None:
        super().__init__(weight)
        self._rows = rows

    def _apply(self, x: Tensor) -> Tensor:
        return self._rows.multiply(x, self.weight)


def uncopied_matrices(plan: Plan, weights: Mapping[str, Tensor]) -> frozenset[str]:
    """Return the dense layers' matrices that are larger than the Gram matrices of one row."""
    return frozenset(
        key for key, vectors in plan.dense_rows.items() if vectors**2 <= weights[key].numel()
    )


class RowGradients:
    """The gradient of each row of one step, for its own client's weights.

    Args:
        plan: The model's plan for batches of one row.
        weights: The clients' tensors, each [clients, ...].
        trained: The names of those that take a gradient.
        rows: The owner of each row.

    Attributes:
        losses: The loss of each row, once `compute` has run.
    """

    losses: Tensor

    def __init__(
        self, plan: Plan, weights: Mapping[str, Tensor], trained: Sequence[str], rows: OwnedRows
    ) -> None:
        self._plan = plan
        self._rows = rows
        uncopied = uncopied_matrices(plan, {key: value[0] for key, value in weights.items()})
        self._model: dict[str, Any] = {
            key: _OwnersMatrix(weights[key], rows)
            if key in uncopied
            else rows.for_each_row(weights[key])
            for key in plan.used
        }
        reached = [key for key in trained if key in plan.used]
        self._matrices = {key: self._model[key] for key in reached if key in uncopied}
        self._copies = {
            key: self._model[key].requires_grad_() for key in reached if key not in uncopied
        }
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        """For each matrix, the gradients at its outputs and its inputs, [rows, vectors, ...]."""
        self._flat: Tensor
        """The gradients of all copied tensors, side by side, [rows, elements]."""

    def compute(self, task: Task, batch: Batch, masks: KeyedMasks | None) -> None:
        """Run the forward and the backward pass. `masks` has a key for each row."""
        step = StackStep([1] * len(self._rows), 1, masks=masks)
        logits = self._plan(step, batch.x[:, None], self._model).flatten(0, 1).float()
        losses = task.criterion(logits, batch.y)
        self.losses = losses.detach()

        outputs = [y for matrix in self._matrices.values() for y in matrix.outputs]
        inputs = [*self._copies.values(), *outputs]
        if not inputs or not losses.requires_grad:
            raise UnverifiedStack("no gradient reaches what it trains")
        gradients = iter(torch.autograd.grad(losses.sum(), inputs, materialize_grads=True))
        flat = [next(gradients).reshape(len(losses), -1) for _ in self._copies]
        self._flat = torch.cat(flat, 1) if flat else losses.new_zeros(len(losses), 0)
        for key, matrix in self._matrices.items():
            at_outputs = [next(gradients) for _ in matrix.outputs]
            self._factors[key] = (_joined(at_outputs), _joined(matrix.inputs))

    def add_clipped(self, clip: float, scales: Tensor, sums: Mapping[str, Tensor]) -> None:
        """Clip each row's whole gradient to the norm `clip`, and add it to its client's sum.

        A row whose gradient is not finite adds nothing.

        Args:
            clip: The largest norm.
            scales: A further factor on the rows of each client, [clients].
            sums: Each client's sums by name, [clients, ...], which are changed in place.
        """
        rows = self._rows
        squares = torch.linalg.vecdot(self._flat, self._flat)
        for at_outputs, inputs in self._factors.values():
            squares += _squared_norms(at_outputs, inputs)
        norms = squares.sqrt()
        is_finite = norms.isfinite()
        factors = (clip / norms.clamp_min(clip)).where(is_finite, 0) * scales[rows.owners]
        # Reading whether all rows are finite would wait for a GPU.
        may_have_nan = not (is_finite.is_cpu and is_finite.all())

        def cleaned(value: Tensor) -> Tensor:
            return value.nan_to_num(0, 0, 0) if may_have_nan else value

        by_client = factors.new_zeros(rows.width, len(rows))
        by_client.scatter_(0, rows.owners[None], factors[None])
        sizes = [copy[0].numel() for copy in self._copies.values()]
        for key, total in zip(self._copies, (by_client @ cleaned(self._flat)).split(sizes, 1)):
            sums[key].add_(total.view(sums[key].shape))
        for key, (at_outputs, inputs) in self._factors.items():
            scaled = cleaned(at_outputs) * factors[:, None, None]
            sums[key].baddbmm_(rows.padded(scaled).mT, rows.padded(cleaned(inputs)))


def _joined(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)


def _squared_norms(at_outputs: Tensor, inputs: Tensor) -> Tensor:
    """Return ‖Σ_t g_t·x_tᵀ‖² for each row, without forming that matrix."""
    if inputs.shape[1] == 1:
        return (at_outputs.norm(dim=2) * inputs.norm(dim=2)).square_()[:, 0]
    # Terms may cancel here, and a norm that came out too small would clip too little.
    at_outputs = at_outputs.double()
    inputs = inputs.double()
    return ((at_outputs @ at_outputs.mT) * (inputs @ inputs.mT)).sum((1, 2)).clamp_min(0).float()
