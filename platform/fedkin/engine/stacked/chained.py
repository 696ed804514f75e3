"""Clients of a plain chain of layers, trained one after another inside one kernel."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.kernels.chain import Chain
from fedkin.engine.requests import Train, Trained
from fedkin.engine.stacked.results import Slot, StackResult
from fedkin.engine.workspace import Workspace


class ChainStack:
    """As `OptimisedStack`, for the task's own loss and plain SGD."""

    def __init__(self, space: Workspace, chain: Chain, requests: Sequence[Train]) -> None:
        self.space, self.chain, self.requests = space, chain, requests

    def train(self) -> None:
        space, requests = self.space, self.requests
        schedules, starts = (
            [BatchOrder(request, space) for request in requests],
            [x.carry[0] for x in requests],
        )
        seen = [
            (request.rows, schedule.positions()) for request, schedule in zip(requests, schedules)
        ]
        settings = space.optimiser(requests[0])
        tensors, losses, self._finite = self.chain.train(
            starts,
            [request.anchor for request in requests if request.anchor],
            (-settings.lr, settings.lr * settings.weight_decay, settings.lr * requests[0].mu),
            space.inputs,
            np.concatenate([rows.index[positions] for rows, positions in seen]),
            np.concatenate([rows.labels.numpy()[positions] for rows, positions in seen]),
            [schedule.lengths for schedule in schedules],
            np.concatenate([schedule.divisors for schedule in schedules]),
        )
        counts = np.array([len(positions) for _, positions in seen])
        self._losses = np.add.reduceat(losses, counts.cumsum() - counts, dtype=np.float64) / counts
        self._ends = StackResult(starts, tensors, {})

    def results(self) -> Iterator[Trained]:
        for slot, (loss, finite) in enumerate(zip(self._losses.tolist(), self._finite.tolist())):
            yield Trained((Slot(self._ends, slot),), (loss,), finite and math.isfinite(loss))
