"""One run's actors, held as one placement group."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from fedkin.errors import Lost
from fedkin_actors import wire
from fedkin_actors.actors import ClientActor, ServerActor, fetch
from fedkin_actors.capacity import Request

POLL_SECONDS, SERVER_THREADS = 0.2, 4


class Crew:
    def __init__(self, request: Request, stop: threading.Event) -> None:
        self.request, self._stop = request, stop
        bundle = {"CPU": request.cpus} | ({"GPU": request.gpus} if request.gpus else {})
        self.group = placement_group(
            [bundle] * request.actors + [{"GPU": request.server_gpus}] * bool(request.server_gpus)
        )
        self.clients: list[Any] = []
        self.server: Any = None

    def _in_bundle(self, index: int) -> Any:
        return PlacementGroupSchedulingStrategy(self.group, index)

    def start(self, patience: float) -> list[tuple[str, list[str], str]]:
        """Start the actors in the group, which must be ready. Returns each client actor's node, GPUs and device."""
        request = self.request
        for index in range(request.actors):
            options = {
                "num_cpus": request.cpus,
                "num_gpus": request.gpus,
                "scheduling_strategy": self._in_bundle(index),
            }
            self.clients.append(ClientActor.options(**options).remote(request.cpus, request.gpus))  # type: ignore[attr-defined]
        if request.server_gpus or request.teachers:
            where = self._in_bundle(request.actors if request.server_gpus else 0)
        else:  # beside the driver, whose node is the least likely to vanish
            where = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        server = ServerActor.options(num_cpus=0, num_gpus=request.server_gpus, scheduling_strategy=where)  # type: ignore[attr-defined]
        self.server = server.remote(min(SERVER_THREADS, request.actors), request.server_gpus)
        return self._get([actor.place.remote() for actor in (*self.clients, self.server)], patience)[:-1]

    def open(self, setup: bytes, population: Any) -> "RemoteServer":
        """Set the actors up for a run. `population` is a reference into the object store."""
        stored = ray.put(setup)
        opening = [client.open.remote(stored, population) for client in self.clients]
        self._get([*opening, self.server.open.remote(stored, population, self.clients)])
        return RemoteServer(self._call)

    def _call(self, name: str, *args: Any) -> Any:
        return self._get([self.server.call.remote(name, wire.dumps(args))])[0]

    def _get(self, references: list[Any], patience: float = float("inf")) -> list[Any]:
        deadline, pending = time.monotonic() + patience, references
        while pending := ray.wait(pending, num_returns=len(pending), timeout=POLL_SECONDS)[1]:
            if self._stop.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise Lost("The actors did not start in time.")
        return fetch(references)

    def close(self) -> None:
        for actor in filter(None, [self.server, *self.clients]):
            ray.kill(actor)
        remove_placement_group(self.group)


class RemoteServer:
    """Stands in for the `Server` inside the server actor."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)
