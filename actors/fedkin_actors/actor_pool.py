"""Places groups of actors on a connected Ray, and hands them from one run to the next."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from fedkin.core import devices
from fedkin.core.errors import InputError, RunError
from fedkin.core.row_file import RowFile
from fedkin.data.population import Population
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin_actors import cluster_file, row_reader, serialisation
from fedkin_actors.actor_group import ActorGroup
from fedkin_actors.capacity import Capacity, Demand, Nodes, demand_for, is_small, never_fits
from fedkin_actors.settings import Cluster
from fedkin_actors.startup import BOOTSTRAP

AUTOSCALER_SECONDS = 12  # an autoscaler looks at the demand every five
START_SECONDS = 120


def capacity_up(gpus: bool = True) -> Capacity:
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    kinds = Counter((found.get("CPU", 0), int(found.get("GPU", 0)) * gpus) for found in alive)
    return Capacity(
        [Nodes("node", cpus, gpus, count) for (cpus, gpus), count in sorted(kinds.items())]
    )


def _launching() -> bool:
    from ray.autoscaler.v2.sdk import get_cluster_status

    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=5)
    except Exception:  # a cluster without an autoscaler may have no status to give
        return False
    return bool(status.pending_launches or status.pending_nodes)


class ActorPool:
    def __init__(
        self, joined: bool, teachers: bool, stop: threading.Event, say: Callable[[str], None]
    ) -> None:
        """`joined` says that this is not the embedded Ray. `teachers` holds for all runs, so that they share groups."""
        self.joined, self.teachers, self.stop, self.say = joined, teachers, stop, say
        self._idle: list[ActorGroup] = []
        self._lock = threading.Lock()
        self._stored: dict[object, Any] = {}
        self._reader: Any = None
        serialisation.send_users_code_by_value()
        alone = not joined and len(ray.nodes()) == 1
        self._no_gpu = (
            devices.why_no_gpu() if alone and ray.cluster_resources().get("GPU") else None
        )
        if self._no_gpu:
            say(f"This machine's GPU is not used: {self._no_gpu}.")

    def _can_grow_to(self, settings: Cluster) -> Capacity | None:
        launcher = Path.home() / BOOTSTRAP
        if self.joined and settings.file:
            return cluster_file.capacity_of(Path(settings.file))
        if (
            self.joined
            and launcher.exists()
            and "available_node_types" in cluster_file.read(launcher)
        ):
            return cluster_file.capacity_of(launcher)
        return None

    def _demand(
        self, settings: Cluster, setup: RunSetup, before: int | None = None
    ) -> tuple[Demand, Capacity]:
        capacity = self._can_grow_to(settings) or capacity_up(
            settings.logical_gpus or not self._no_gpu
        )
        capacity = capacity.wanted_by(settings)
        demand = demand_for(settings, capacity, len(setup.population.names), self.teachers, before)
        free = settings.actors == "auto" and not (self.joined or demand.gpus or demand.server_gpus)
        if free and before in (None, 1) and is_small(setup):
            demand = replace(demand, actors=1, inside=True)
        return demand, capacity

    def side_by_side(self, settings: Cluster, setup: RunSetup) -> int:
        demand, capacity = self._demand(settings, setup)
        return max(1, capacity.copies(demand))

    @contextmanager
    def lease(
        self, settings: Cluster, setup: RunSetup, before: int | None
    ) -> Iterator[tuple[Server, int]]:
        """A stand-in for the run's `Server`, and the number of client actors."""
        try:
            message = serialisation.dumps(replace(setup, population=None))  # type: ignore[arg-type]
        except Exception as error:
            raise InputError(
                f"The model or method cannot be sent to the actors: {error}"
            ) from error
        group = self._group(settings, setup, before)
        try:
            yield group.open(message, self._store(setup.population)), group.demand.actors
        except (
            RunError
        ):  # the actors are idle again, and well unless the error was CUDA's, which lasts
            group.close() if group.demand.gpus or group.demand.server_gpus else self._release(group)
            raise
        except BaseException:
            group.close()
            raise
        self._release(group)

    def _store(self, population: Population) -> Any:
        """Only the latest is kept: runs that share rows come together."""
        with self._lock:
            if population not in self._stored:
                sent = replace(population)  # without what it has cached
                if isinstance(population.inputs.stored, RowFile) and (
                    self.joined or len(ray.nodes()) > 1
                ):
                    self._reader = self._reader or row_reader.start()
                    sent = row_reader.served_by(self._reader, population)
                self._stored = {population: ray.put(serialisation.share(sent))}
            return self._stored[population]

    def _release(self, group: ActorGroup) -> None:
        with self._lock:
            self._idle.append(group)

    def _take_idle(self, demand: Demand | None) -> ActorGroup | None:
        """An idle group that suits. If none does, all idle ones go, to make room."""
        with self._lock:
            for group in self._idle:
                if group.demand == demand:
                    self._idle.remove(group)
                    return group
            while self._idle:
                self._idle.pop().close()
        return None

    def _group(self, settings: Cluster, setup: RunSetup, before: int | None) -> ActorGroup:
        began, told, group = time.monotonic(), 0.0, None
        may_grow = False
        try:
            while not self.stop.is_set():
                # Planned anew each time, since a lost node stays listed for some seconds.
                demand, capacity = self._demand(settings, setup, before)
                waited = time.monotonic() - began
                if not capacity.copies(demand):
                    unknown = self.joined and not self._can_grow_to(settings)
                    may_grow = unknown and (may_grow or _launching())
                    if not may_grow and (
                        not unknown or waited > min(AUTOSCALER_SECONDS, settings.wait)
                    ):
                        raise never_fits(demand, capacity)
                if group and group.demand != demand and not may_grow:
                    group.close()
                    group = None
                if idle := self._take_idle(demand):
                    if group:
                        group.close()
                    return idle
                group = group or ActorGroup(demand, self.stop)
                if group.placement.wait(1):
                    if (
                        troubles := group.start(max(settings.wait, START_SECONDS))
                    ) and not settings.logical_gpus:
                        raise InputError(
                            f"Ray gave an actor a GPU, but {troubles[0]}. Mend that node's torch or driver, or set"
                            " cluster.gpus_per_actor=0 to train on CPUs."
                        )
                    return group
                if waited > settings.wait:
                    raise RunError(
                        f"After cluster.wait = {settings.wait:g} s, {demand} still wait. Up: {capacity_up()}."
                    )
                if waited >= told:
                    self.say(
                        f"Waiting for {group.demand} ({waited:.0f} of {settings.wait:g} s). Up: {capacity_up()}."
                    )
                    told = waited + 15
            raise KeyboardInterrupt
        except BaseException:
            if group:
                group.close()
            raise

    def close(self) -> None:
        self._take_idle(None)
        self._stored = {}
        if self._reader:
            ray.kill(self._reader)
