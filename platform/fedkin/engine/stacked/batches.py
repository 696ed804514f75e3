"""The batches of a stack of clients, step by step."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Rows
from fedkin.core.seeding import default_generator
from fedkin.engine.batch_order import BatchOrder
from fedkin.engine.compile.rules import Pass
from fedkin.engine.refusals import UnverifiedStack
from fedkin.engine.requests import Batch, Train
from fedkin.engine.workspace import Workspace


class _Joined:
    """Several clients' rows end to end, where the inputs are."""

    def __init__(self, parts: Sequence[Rows], device: torch.device) -> None:
        self.starts = np.cumsum([0, *map(len, parts[:-1])])
        self.index = torch.from_numpy(np.concatenate([part.index for part in parts])).to(device)
        self.targets = torch.cat([part.labels for part in parts]).to(device)


class StackBatches:
    """Requests come longest first, so the clients still training are always the first so many.

    A batch is [clients × batch, ...]: client after client, each padded to `size` rows.
    """

    def __init__(
        self, space: Workspace, size: int, requests: Sequence[Train], random: bool
    ) -> None:
        self.space, self.size, self.requests = space, size, requests
        self.schedules = [BatchOrder(request, space) for request in requests]
        self._rows = _Joined([request.rows for request in requests], space.inputs.home)
        self._extra: _Joined | None = None
        steps = len(self.schedules[0].lengths)
        order = np.zeros((steps, len(requests), size), np.int64)
        self._lengths = np.zeros((steps, len(requests)), np.int64)
        divisors = np.ones((steps, len(requests)), np.int64)
        for slot, schedule in enumerate(self.schedules):
            order[: len(schedule.order), slot, : schedule.order.shape[1]] = schedule.order
            self._lengths[: len(schedule.lengths), slot] = schedule.lengths
            divisors[: len(schedule.lengths), slot] = schedule.divisors
        self._order = (
            torch.from_numpy(order + self._rows.starts[:, None]).flatten(1).to(space.inputs.home)
        )
        self._real = np.arange(size) < self._lengths[..., None]
        shares = self._real / divisors[..., None]
        self._shares = torch.from_numpy(shares.astype(np.float32)).flatten(1).to(space.device)
        self._generators = [
            torch.Generator(default_generator(space.device).device) for _ in requests if random
        ]
        self._losses: Tensor | None = None
        self._number = 0
        self.step: Pass
        self.batch: Batch
        self.shares: Tensor
        """Each row's weight in its client's loss; 0 for padding."""

    def __iter__(self) -> Iterator[Batch]:
        for number, lengths in enumerate(self._lengths.tolist()):
            active = [length for length in lengths if length]
            for generator, schedule in zip(self._generators[: len(active)], self.schedules):
                generator.manual_seed(schedule.seed(number))
            self._number, self.step = number, Pass(active, self.size, self._generators)
            count = len(active) * self.size
            self.shares = self._shares[number, :count]
            self.batch = self._take(self._rows, self._order[number, :count])
            yield self.batch

    def _take(self, rows: _Joined, positions: Tensor) -> Batch:
        x, y = (
            self.space.inputs.take(rows.index.index_select(0, positions)),
            rows.targets.index_select(0, positions),
        )
        y = y.to(self.space.device, non_blocking=True)
        return (
            Batch(*self.space.inputs.augment_pair(x, y, self.noise()))
            if self.space.settings.augment
            else Batch(x, y)
        )

    def _padded(self, parts: list[np.ndarray]) -> np.ndarray:
        padded = np.zeros((len(parts), self.size, *parts[0].shape[1:]), parts[0].dtype)
        for mine, part in zip(padded, parts):
            mine[: len(part)] = part
        return padded

    def noise(self) -> np.ndarray:
        parts = [
            self.space.inputs.noise(s.noise, length)
            for s, length in zip(self.schedules, self.step.lengths)
        ]
        return np.concatenate(self._padded(parts))

    def draw(self) -> Batch:
        if self._extra is None:
            self._extra = _Joined(
                [request.extra or request.rows for request in self.requests], self.space.inputs.home
            )
        drawn = self._padded(
            [schedule.draw(length) for schedule, length in zip(self.schedules, self.step.lengths)]
        )
        positions = torch.from_numpy(drawn + self._extra.starts[: len(drawn), None]).flatten()
        return self._take(self._extra, positions.to(self.space.inputs.home, non_blocking=True))

    def record(self, terms: Sequence[Tensor]) -> None:
        """Keep this step's loss of each row, on the device."""
        if self._losses is None:
            self._losses = self._shares.new_zeros(len(terms), *self._shares.shape)
        if len(terms) != len(self._losses):
            raise UnverifiedStack("its loss does not have the same terms in every step")
        for position, term in enumerate(terms):
            self._losses[position, self._number, : len(term)] = term.detach()

    def mean_losses(self) -> list[tuple[float, ...]]:
        if self._losses is None:
            return [()] * len(self.requests)
        losses = np.where(self._real, self._losses.cpu().numpy().reshape(-1, *self._real.shape), 0)
        return [
            tuple(terms)
            for terms in (losses.sum((1, 3), np.float64) / self._lengths.sum(0)).T.tolist()
        ]
