"""The updates to one mean, held as changes while the server's stages work on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.aggregation.origins import start_vector
from fedkin.aggregation.update import Update
from fedkin.core.weights import Weights, mix


class CallFacts(NamedTuple):
    """What the server's stages must know of one call.

    Attributes:
        round: The number of the round.
        received_starts: Gives an update's candidate starts, as its client received them.
        current_starts: Gives the same candidates as the server has them now. The two differ only
            in asynchronous training.
        staleness: In asynchronous training, how many rounds ago each client received its model.
        expected_clients: The denominator of a private mean, which must not depend on who came.
        faulty: The ids of the faulty clients.
        is_empty: Whether no client's update counts, and one stands in only to show the shapes.
        random: The stream for this call's faults, buckets and noise.
    """

    round: int
    received_starts: Callable[[Update], list[Weights]]
    current_starts: Callable[[Update], list[Weights]]
    staleness: Mapping[int, int]
    expected_clients: float
    faulty: Collection[int]
    is_empty: bool
    random: np.random.Generator


class PendingMean:
    """The updates to one mean on their way through the stages, which change it in place.

    Args:
        updates: One update from each client, all with the same tensors.
        position: The position of their start among the candidates, or None if they are changes.
        call: The call in which they were sent.

    Attributes:
        changes: Each client's change from the start that it received, [clients, parameters].
        start: The parameters that the server has now, to which the result is added, [parameters].
        received_start: The parameters that the first client received, [parameters].
        change: The combined change, [parameters]. The stage that aggregates sets it.
        noise_deviation: The standard deviation of the noise on the sum. Clipping sets it.
        buffer_share: The weight of the clients' buffers, beside those that the server has.
    """

    change: Tensor

    def __init__(self, updates: Sequence[Update], position: int | None, call: CallFacts) -> None:
        first = updates[0]
        self.to = first.to
        self.updates = updates
        self.clients = [update.client for update in updates]
        self.noise_deviation = 0.0
        self.buffer_share = 1.0

        current = call.current_starts(first)
        self._server_weights = None if position is None else current[position]
        self.start = start_vector(first.values, current, position)

        def received_start(update: Update) -> Tensor:
            if not call.staleness:
                return self.start
            return start_vector(update.values, call.received_starts(update), position)

        self.received_start = received_start(first)
        self.changes = torch.stack([update.values.vector() for update in updates])
        for change, update in zip(self.changes, updates):
            change -= received_start(update)

    def result(self, robust: bool) -> Weights:
        """Return the weights that stand for the mean. If `robust`, buffers take their median."""
        buffers = self._combined_buffers(robust)
        if self.buffer_share < 1 and self._server_weights is not None:
            shares = [self.buffer_share, 1 - self.buffer_share]
            buffers = mix([buffers, self._server_weights.only(buffers)], shares)
        return self.updates[0].values.with_vector(self.start + self.change) | buffers

    def _combined_buffers(self, robust: bool) -> Weights:
        first = self.updates[0].values
        of_clients = [update.values.only(first.layout.buffers) for update in self.updates]
        if not robust:
            return mix(of_clients, [update.weight for update in self.updates])
        medians = {}
        for key in of_clients[0]:
            values = torch.stack([buffers[key] for buffers in of_clients])
            medians[key] = values.double().median(0).values.to(first[key].dtype)
        return Weights(medians, first.layout)
