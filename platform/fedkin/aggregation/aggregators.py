"""The two ways to collect the updates of one call: as running sums, or one by one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from fedkin.aggregation.update import Update, masks_of
from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.rows import CPU
from fedkin.core.weights import Weights
from fedkin.engine.stacked.results import SlotSum


class Means(NamedTuple):
    """The result of a call's updates.

    Attributes:
        weights: The weighted mean for each name that clients sent to.
        coverage: For each mean whose clients gave masks, the share of them that sent each entry.
    """

    weights: dict[Any, Weights]
    coverage: dict[Any, Weights]


class Aggregator(Protocol):
    """Collects the updates of one call. Each host fills one, and the server merges them."""

    needs_single_updates: bool
    """Whether each update travels to the server by itself, and is not added up on its host."""

    def __bool__(self) -> bool:
        """Return whether any update has been added."""

    def add(self, update: Update) -> None:
        """Take one update."""

    def settle(self) -> None:
        """Finish any work that was put off. A host calls this before the aggregator leaves it."""

    def merge(self, other: Self) -> None:
        """Take all that another host has collected."""

    def updates_of(self, client: int) -> list[Update]:
        """Return the updates of `client`, who must be the only one that has sent any."""

    def means(self) -> Means:
        """Return the weighted means of all updates."""


class RunningSum:
    """Adds each update to its sum as it arrives, so that no process holds a model for each client.

    The updates of clients who trained in one stack are added up inside that stack.

    Args:
        device: Where the updates are added up. The sums leave it when they are settled.
    """

    needs_single_updates = False

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device
        self.sums: dict[Hashable, SlotSum] = {}

    def __bool__(self) -> bool:
        return bool(self.sums)

    def add(self, update: Update) -> None:
        """Add one update to the sum for its mean."""
        if update.to not in self.sums:
            self.sums[update.to] = SlotSum(update.values.layout, self._device)
        self.sums[update.to].add(update.values, update.weight)

    def settle(self) -> None:
        """Add the updates that are still waiting in a stack, and bring the sums to the CPU."""
        self._device = CPU
        for total in self.sums.values():
            total.settle()

    def merge(self, other: RunningSum) -> None:
        """Add another host's sums to these."""
        for to, total in other.sums.items():
            self.sums.setdefault(to, SlotSum(total.layout)).merge(total)

    def updates_of(self, client: int) -> list[Update]:
        """Return updates that stand for the sums: one for each mean and each weight in it."""
        updates = []
        for to, total in self.sums.items():
            mean = total.mean()
            for weight in set(total.shares.values()):
                keys = [key for key, share in total.shares.items() if share == weight]
                updates.append(Update(client, to, mean.only(keys), weight))
        return updates

    def means(self) -> Means:
        """Return the means. Under masks, each entry is averaged over the clients who sent it."""
        means = {to: self.sums[to].mean() for to in sorted(self.sums, key=str)}
        masked = [to for to in means if masks_of(to) in means]
        coverage = {to: means.pop(masks_of(to)) for to in masked}
        for to in masked:
            self._require_masks_from_all(to)
            means[to] = means[to].map(torch.div, coverage[to])
        return Means(means, coverage)

    def _require_masks_from_all(self, to: Hashable) -> None:
        of_all_senders = self.sums[to].shares
        for key, share in self.sums[masks_of(to)].shares.items():
            if share < 0.999999 * of_all_senders[key]:
                raise RunError("All who send to one mean must give a mask, or none of them.")


class Gathered:
    """Keeps every update by itself.

    Robust rules and clipping need that. So does the eager engine, whose bits do not depend on the
    number of hosts because the server adds the updates in the order of the clients' ids.
    """

    needs_single_updates = True

    def __init__(self, updates: Iterable[Update] = ()) -> None:
        self.updates = list(updates)

    def __bool__(self) -> bool:
        return bool(self.updates)

    def add(self, update: Update) -> None:
        """Keep a copy of the update, since its client may go on writing to what it has sent."""
        values = trees.map_tensors(_compact_copy, trees.on_cpu(update.values))
        self.updates.append(update._replace(values=values))

    def settle(self) -> None:
        """Do nothing, since no work is put off."""

    def merge(self, other: Gathered) -> None:
        """Keep another host's updates beside these."""
        self.updates += other.updates

    def updates_of(self, client: int) -> list[Update]:
        """Return the updates that `client` has sent."""
        return [update for update in self.updates if update.client == client]

    def means(self) -> Means:
        """Return the means, having added the updates in the order of the clients' ids."""
        total = RunningSum()
        for update in sorted(self.updates, key=lambda update: update.client):
            total.add(update)
        return total.means()


def _compact_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
