"""Places crews on a connected Ray, and hands them from one run to the next."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from fedkin.errors import InputError, RunError
from fedkin.run_setup import Setup
from fedkin_actors import cluster_file, wire
from fedkin_actors.capacity import Capacity, Nodes, Request, never_fits, request_for
from fedkin_actors.crew import Crew
from fedkin_actors.runtime import BOOTSTRAP
from fedkin_actors.settings import Cluster

AUTOSCALER_SECONDS = 12  # an autoscaler looks at the demand every five
START_SECONDS = 120


def capacity_up() -> Capacity:
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kinds = Counter((found.get("CPU", 0), int(found.get("GPU", 0))) for found in alive)
    return Capacity([Nodes("node", cpus, gpus, count) for (cpus, gpus), count in sorted(kinds.items())])


def _launching() -> bool:
    from ray.autoscaler.v2.sdk import get_cluster_status

    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=5)
    except Exception:  # a cluster without an autoscaler may have no status to give
        return False
    return bool(status.pending_launches or status.pending_nodes)


class Crews:
    def __init__(self, joined: bool, teachers: bool, stop: threading.Event, say: Callable[[str], None]) -> None:
        """`joined` says that this is not the embedded Ray. `teachers` holds for all runs, so that they share crews."""
        self.joined, self.teachers, self.stop, self.say = joined, teachers, stop, say
        self._idle: list[Crew] = []
        self._lock = threading.Lock()
        self._stored: dict[object, Any] = {}
        wire.send_users_code_by_value()

    def _can_grow_to(self, settings: Cluster) -> Capacity | None:
        launcher = Path.home() / BOOTSTRAP
        if self.joined and settings.file:
            return cluster_file.capacity_of(Path(settings.file))
        if self.joined and launcher.exists() and "available_node_types" in cluster_file.read(launcher):
            return cluster_file.capacity_of(launcher)
        return None

    def _request(self, settings: Cluster, clients: int, before: int | None = None) -> tuple[Request, Capacity]:
        capacity = self._can_grow_to(settings) or capacity_up()
        return request_for(settings, capacity, clients, self.teachers, before), capacity

    def side_by_side(self, settings: Cluster, clients: int) -> int:
        request, capacity = self._request(settings, clients)
        return max(1, capacity.copies(request))

    @contextmanager
    def lease(self, settings: Cluster, setup: Setup, before: int | None) -> Iterator[tuple[Any, int]]:
        """A stand-in for the run's `Server`, and the number of client actors."""
        try:
            message = wire.dumps(replace(setup, population=None))  # type: ignore[arg-type]
        except Exception as error:
            raise InputError(f"The model or method cannot be sent to the actors: {error}") from error
        crew = self._crew(settings, len(setup.population.names), before)
        try:
            yield crew.open(message, self._store(setup.population)), crew.request.actors
        except RunError:  # the actors are well, and idle again
            self._release(crew)
            raise
        except BaseException:
            crew.close()
            raise
        self._release(crew)

    def _store(self, population: object) -> Any:
        with self._lock:
            if population not in self._stored:
                self._stored = {population: ray.put(wire.share(population))}  # runs that share rows come together
            return self._stored[population]

    def _release(self, crew: Crew) -> None:
        with self._lock:
            self._idle.append(crew)

    def _take_idle(self, request: Request | None) -> Crew | None:
        """An idle crew that suits. If none does, all idle ones go, to make room."""
        with self._lock:
            for crew in self._idle:
                if crew.request == request:
                    self._idle.remove(crew)
                    return crew
            while self._idle:
                self._idle.pop().close()
        return None

    def _crew(self, settings: Cluster, clients: int, before: int | None) -> Crew:
        began, told, crew = time.monotonic(), 0.0, None
        may_grow = False
        try:
            while not self.stop.is_set():
                # Planned anew each time, since a lost node stays listed for some seconds.
                request, capacity = self._request(settings, clients, before)
                waited = time.monotonic() - began
                if not capacity.copies(request):
                    unknown = self.joined and not self._can_grow_to(settings)
                    may_grow = unknown and (may_grow or _launching())
                    if not may_grow and (not unknown or waited > min(AUTOSCALER_SECONDS, settings.wait)):
                        raise never_fits(request, capacity)
                if crew and crew.request != request and not may_grow:
                    crew.close()
                    crew = None
                if idle := self._take_idle(request):
                    if crew:
                        crew.close()
                    return idle
                crew = crew or Crew(request, self.stop)
                if crew.group.wait(1):
                    devices = {device for *_, device in crew.start(max(settings.wait, START_SECONDS))}
                    if crew.request.gpus and "cpu" in devices:
                        self.say("Ray gave the actors GPUs, but torch finds no CUDA there, so they train on CPUs.")
                    return crew
                if waited > settings.wait:
                    raise RunError(
                        f"After cluster.wait = {settings.wait:g} s, {request} still wait. Up: {capacity_up()}."
                    )
                if waited >= told:
                    self.say(f"Waiting for {crew.request} ({waited:.0f} of {settings.wait:g} s). Up: {capacity_up()}.")
                    told = waited + 15
            raise KeyboardInterrupt
        except BaseException:
            if crew:
                crew.close()
            raise

    def close(self) -> None:
        self._take_idle(None)
        self._stored = {}
