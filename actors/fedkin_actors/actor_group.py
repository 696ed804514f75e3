"""One run's actors, held as one placement group."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from fedkin.core.errors import WorkerLost
from fedkin.runtime.server import Server
from fedkin_actors import serialisation
from fedkin_actors.actors import ClientActor, ServerActor, fetch
from fedkin_actors.capacity import Demand

POLL_SECONDS, SERVER_THREADS = 0.2, 4


class ActorGroup:
    def __init__(self, demand: Demand, stop: threading.Event) -> None:
        self.demand, self._stop = demand, stop
        bundle = {"CPU": demand.cpus} | ({"GPU": demand.gpus} if demand.gpus else {})
        self.placement = placement_group(
            [bundle] * demand.actors + [{"GPU": demand.server_gpus}] * bool(demand.server_gpus)
        )
        self.clients: list[Any] = []
        self.server: Any = None

    def _in_bundle(self, index: int) -> Any:
        return PlacementGroupSchedulingStrategy(self.placement, index)

    def start(self, patience: float) -> list[str]:
        """Start the actors in the group, which must be ready. Returns what keeps any of them from its GPU."""
        demand = self.demand
        for index in range(0 if demand.inside else demand.actors):
            options = {
                "num_cpus": demand.cpus,
                "num_gpus": demand.gpus,
                "scheduling_strategy": self._in_bundle(index),
            }
            self.clients.append(ClientActor.options(**options).remote(demand.cpus, demand.gpus))  # type: ignore[attr-defined]
        if demand.server_gpus or demand.teachers or demand.inside:
            where = self._in_bundle(demand.actors if demand.server_gpus else 0)
        else:  # beside the driver, whose node is the least likely to vanish
            where = NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=True
            )
        server = ServerActor.options(
            num_cpus=0, num_gpus=demand.server_gpus, scheduling_strategy=where
        )  # type: ignore[attr-defined]
        self.server = server.remote(min(SERVER_THREADS, demand.actors), demand.server_gpus)
        return list(
            filter(
                None, self._get([x.ready.remote() for x in (*self.clients, self.server)], patience)
            )
        )

    def open(self, setup: bytes, population: Any) -> Server:
        """Set the actors up for a run. `population` is a reference into the object store."""
        stored = ray.put(setup)
        opening = [client.open.remote(stored, population) for client in self.clients]
        self._get([*opening, self.server.open.remote(stored, population, self.clients)])
        return cast(Server, _RemoteServer(self._call))

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._get([self.server.call.remote(serialisation.dumps((function, args)))])[0]

    def _get(self, references: list[Any], patience: float = float("inf")) -> list[Any]:
        deadline, pending = time.monotonic() + patience, references
        while pending := ray.wait(pending, num_returns=len(pending), timeout=POLL_SECONDS)[1]:
            if self._stop.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise WorkerLost("The actors did not start in time.")
        return fetch(references)

    def close(self) -> None:
        for actor in filter(None, [self.server, *self.clients]):
            ray.kill(actor)
        remove_placement_group(self.placement)


class _RemoteServer:
    """Stands in for the `Server` inside the server actor."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, getattr(Server, name))
