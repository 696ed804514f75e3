"""One client's batches and random draws, the same on either path of the engine."""

from functools import cached_property

import numpy as np

from fedkin.core.seeding import rng, seed_of
from fedkin.core.settings import Training
from fedkin.engine.requests import Train
from fedkin.engine.workspace import Workspace


def epoch_lengths(count: int, settings: Training, batch_norm: bool) -> list[int]:
    """The length of each batch in an epoch over `count` rows."""
    batch, steps = min(settings.batch, count), settings.steps(count)
    lengths = [batch] * (steps - 1) + [min(batch, count - (steps - 1) * batch)]
    if lengths[-1] == 1 < batch and batch_norm:
        # One row has no batch statistics, and a whole step on it with running ones can wreck the model.
        lengths[-2:] = batch + 1 - (batch + 1) // 2, (batch + 1) // 2
    return lengths


def has_batch_norm(request: Train, space: Workspace) -> bool:
    return any(
        space.models[request.carry[place].layout.model].batch_norm for place in request.parts
    )


class BatchOrder:
    """`order[step, :lengths[step]]` are the positions in the request's rows of that step's batch.

    The rest of a short batch repeats one of the client's own rows, and must be masked.
    The sum of a batch's losses is divided by `divisors[step]`. Under `train.short_batch=scaled` that is the length of
    a whole batch, so that every row of an epoch has the same weight.
    """

    def __init__(self, request: Train, space: Workspace) -> None:
        self.request = request
        count = len(request.rows)
        lengths = epoch_lengths(count, space.settings, has_batch_norm(request, space))
        batch, used, self._per_epoch = min(space.settings.batch, count), sum(lengths), len(lengths)
        order = np.zeros((len(request.epochs), self._per_epoch * batch), np.int64)
        gapless = len(lengths) < 2 or lengths[-2] == batch
        real = slice(used) if gapless else (np.arange(batch) < np.array(lengths)[:, None]).ravel()
        for place, epoch in enumerate(request.epochs):
            order[place, real] = rng(*request.stream, "order", epoch).permutation(count)[:used]
        self.order, self.lengths = order.reshape(-1, batch), lengths * len(order)
        if steps := request.only_steps:
            self.order, self.lengths = (
                self.order[list(steps)],
                [self.lengths[step] for step in steps],
            )
        self.divisors = (
            [batch] * len(self.lengths) if space.settings.short_batch == "scaled" else self.lengths
        )

    def positions(self) -> np.ndarray:
        """Of all its batches end to end, without padding."""
        if sum(self.lengths) == self.order.size:
            return self.order.ravel()
        return self.order[np.arange(self.order.shape[1]) < np.array(self.lengths)[:, None]]

    def seed(self, step: int) -> int:
        """For the model's own randomness, such as dropout."""
        epoch, within = divmod(step, self._per_epoch)
        return seed_of(*self.request.stream, "model", self.request.epochs[epoch], within)

    @cached_property
    def noise(self) -> np.random.Generator:
        return rng(*self.request.stream, "noise", self.request.epochs.start)

    @cached_property
    def _draws(self) -> np.random.Generator:
        return rng(*self.request.stream, "draws", self.request.epochs.start)

    def draw(self, count: int) -> np.ndarray:
        """Positions of another batch, in the extra rows if there are any."""
        available = len(self.request.extra or self.request.rows)
        return self._draws.choice(available, count, replace=count > available)
