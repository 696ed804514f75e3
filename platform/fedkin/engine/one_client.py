"""What a custom loss or step works with when it runs for one client, on either path."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Rows
from fedkin.core.weights import Weights
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.context import Passes
from fedkin.engine.requests import Batch, Train
from fedkin.engine.workspace import Workspace


def terms_of(loss: Any, batch: Batch) -> list[Tensor]:
    """Each term of a custom loss, for each row. A scalar is the same for all of them."""
    rows, terms = len(batch.y), []
    for term in loss if isinstance(loss, tuple) else (loss,):
        term = (
            torch.full((), float(term), device=batch.y.device) if isinstance(term, Real) else term
        )
        if not isinstance(term, Tensor) or term.shape not in ((), (1,), (rows,)):
            given = (
                f"shape {tuple(term.shape)} for {rows} rows"
                if isinstance(term, Tensor)
                else type(term).__name__
            )
            raise TypeError(
                f"A loss must give a scalar, one value for each row, or a tuple of those, not {given}."
            )
        terms.append(term if term.shape == (rows,) else term.expand(rows))
    return terms


class OneClient(Passes):
    """`Ops`, but for the model's passes."""

    def __init__(self, space: Workspace, request: Train, schedule: BatchOrder) -> None:
        self.space, self.request, self.schedule = space, request, schedule
        self.lr, self.criterion, self.link = (
            space.optimiser(request).lr,
            space.task.criterion,
            space.task.link,
        )
        self.parts, self._context = request.parts, request.context
        self.length = 0
        """Of the batch in hand."""

    def take(self, rows: Rows, positions: np.ndarray) -> Batch:
        inputs, chosen = self.space.inputs, rows[positions]
        x, y = inputs.take(chosen.index), chosen.labels.to(self.space.device)
        if self.space.settings.augment:
            x, y = inputs.augment_pair(x, y, inputs.noise(self.schedule.noise, len(x)))
        return Batch(x, y)

    def augment(self, x: Tensor) -> Tensor:
        return self.space.inputs.augment(x, self.space.inputs.noise(self.schedule.noise, len(x)))

    def draw(self) -> Batch:
        return self.take(self.request.extra or self.request.rows, self.schedule.draw(self.length))

    def grad(self, weights: Weights, batch: Batch, fixed: Weights | None = None) -> Weights:
        raise TypeError("ops.grad belongs in a step, not in a loss.")
