"""The room of one group of actors, as Ray's placement groups, and who else holds or wants some."""

import uuid
from collections import Counter
from typing import Any, NamedTuple, TypeAlias

from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedkin_actors.capacity import Demand

PREFIX = "fedkin"
"""A placement group's name is this, its command's name and a name of its own, joined by dashes."""
Place: TypeAlias = PlacementGroupSchedulingStrategy


def _client_bundle(demand: Demand) -> dict[str, float]:
    return {"CPU": demand.cpus, "GPU": demand.gpus} if demand.gpus else {"CPU": demand.cpus}


class Reservation:
    """Asks Ray for the room of some actors. Room that is asked for makes an autoscaler add nodes.

    Args:
        demand: How many actors there are, and what each takes.
        command: The name of the command that asks.
        is_elastic: Whether each client actor's room is asked for by itself, so that the run can
            begin with a part of it. Otherwise all comes at once, or none.
    """

    def __init__(self, demand: Demand, command: str, is_elastic: bool) -> None:
        self.is_elastic = is_elastic
        self._demand = demand
        self._command = command
        self._granted: list[Any] = []
        self._pending: list[Any] = []
        if is_elastic:
            self.ask_for(demand.actors)
            return
        bundles = [_client_bundle(demand)] * demand.actors
        if demand.server_gpus:
            bundles.append({"GPU": demand.server_gpus})
        self._pending.append(self._request(bundles))

    def _request(self, bundles: list[dict[str, float]]) -> Any:
        return placement_group(bundles, name=f"{PREFIX}-{self._command}-{uuid.uuid4().hex[:12]}")

    def ask_for(self, actors: int) -> None:
        """Change how many client actors an elastic reservation is for. The last go first."""
        if not self.is_elastic:
            return
        while len(self._granted) + len(self._pending) > actors:
            remove_placement_group((self._pending or self._granted).pop())
        while len(self._granted) + len(self._pending) < actors:
            self._pending.append(self._request([_client_bundle(self._demand)]))

    def places(self) -> list[Place]:
        """Return the place of each client actor whose room has been granted, in a lasting order."""
        for group in list(self._pending):
            if placement_group_table(group)["state"] == "CREATED":
                self._pending.remove(group)
                self._granted.append(group)
        per_group = 1 if self.is_elastic else self._demand.actors
        return [Place(group, index) for group in self._granted for index in range(per_group)]

    def place_of_servers_gpu(self) -> Place:
        """Return the place of a server that has a share of a GPU. It comes after the clients'."""
        return Place(self._granted[0], self._demand.actors)

    def close(self) -> None:
        """Give all room back, and ask for no more."""
        for group in (*self._pending, *self._granted):
            remove_placement_group(group)
        self._pending = []
        self._granted = []


class Rivals(NamedTuple):
    """The other commands of fedkin on a cluster."""

    holding: int
    """How many have resources."""
    waiting: int
    """How many ask for some, and have none."""

    @classmethod
    def of(cls, command: str) -> "Rivals":
        """Look at the cluster as it is now, from the command of this name."""
        granted: Counter[str] = Counter()
        for group in placement_group_table().values():
            prefix, _, rest = group["name"].partition("-")
            owner = rest.partition("-")[0]
            if prefix == PREFIX and owner != command and group["state"] != "REMOVED":
                granted[owner] += group["state"] == "CREATED"
        waiting = sum(count == 0 for count in granted.values())
        return cls(len(granted) - waiting, waiting)
