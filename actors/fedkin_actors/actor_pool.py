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
from fedkin.core.devices import DeviceMap
from fedkin.core.errors import InputError, RunError
from fedkin.core.row_file import RowFile
from fedkin.data.population import Population
from fedkin.runtime.run_handle import RunHandle
from fedkin.runtime.setup import RunSetup
from fedkin_actors import cluster_file, row_reader, serialisation
from fedkin_actors.actor_group import ActorGroup
from fedkin_actors.capacity import (
    Capacity,
    Demand,
    NodeType,
    is_small,
    never_fits,
    plan_run,
    remark_on,
)
from fedkin_actors.fast_start import ray_internals
from fedkin_actors.settings import Cluster
from fedkin_actors.startup import LAUNCHER_FILE

AUTOSCALER_SECONDS = 12
"""How long an autoscaler is given to react. It looks at the demand every five seconds."""
START_SECONDS = 120
"""Actors that have their resources get at least this long to start."""
PROGRESS_SECONDS = 15
"""How often the user is told that a run still waits."""


def current_capacity(count_gpus: bool = True) -> Capacity:
    """Return the capacity of the nodes that are up now."""
    sizes: Counter[tuple[float, int]] = Counter()
    for node in ray.nodes():
        if node["Alive"]:
            cpus = node["Resources"].get("CPU", 0)
            gpus = int(node["Resources"].get("GPU", 0)) if count_gpus else 0
            sizes[cpus, gpus] += 1
    return Capacity(
        [NodeType("node", cpus, gpus, count) for (cpus, gpus), count in sorted(sizes.items())]
    )


def _is_launching_nodes() -> bool:
    return ray_internals.is_launching_nodes(ray.get_runtime_context().gcs_address)


def _serialise_without_population(setup: RunSetup) -> bytes:
    try:
        return serialisation.dumps(replace(setup, population=None))  # type: ignore[arg-type]
    except Exception as error:
        raise InputError(f"The model or method cannot be sent to the actors: {error}") from error


class ActorPool:
    """The groups of actors of one command. Several threads may lease from it at once.

    Args:
        joined: Whether this is a cluster that fedkin has joined, and not the embedded Ray.
        server_trains: Whether any of the command's methods trains on the server. It holds for all
            runs, so that they can share groups.
        stop: When this is set, any wait raises `KeyboardInterrupt`.
        say: Shows a line to the user.
    """

    def __init__(
        self, joined: bool, server_trains: bool, stop: threading.Event, say: Callable[[str], None]
    ) -> None:
        self._joined = joined
        self._server_trains = server_trains
        self._stop = stop
        self._say = say
        self._lock = threading.Lock()
        self._idle: list[ActorGroup] = []
        self._stored_population: dict[Population, Any] = {}
        self._row_reader: Any = None
        self._remarks: set[str] = set()
        serialisation.send_users_code_by_value()

        self._why_no_gpu = None
        if self._is_one_machine() and ray.cluster_resources().get("GPU"):
            self._why_no_gpu = devices.why_no_gpu()
        if self._why_no_gpu:
            say(f"This machine's GPU is not used: {self._why_no_gpu}.")

    def side_by_side(self, settings: Cluster, setup: RunSetup) -> int:
        """Return how many runs like this one can go at once."""
        demand, capacity = self._plan(settings, setup)
        return max(1, capacity.copies(demand))

    @contextmanager
    def lease(
        self, settings: Cluster, setup: RunSetup, earlier_actors: int | None
    ) -> Iterator[tuple[RunHandle, int]]:
        """Lend a group of actors to one run, waiting for resources if need be.

        Args:
            settings: The run's `cluster` section.
            setup: The run.
            earlier_actors: For a resumed run, the number of client actors that it had.

        Yields:
            A stand-in for the run's `Server`, and the number of client actors.

        Raises:
            InputError: If the run can never fit the cluster, or cannot be sent to it.
            RunError: If the resources have not come after `cluster.wait`.
        """
        message = _serialise_without_population(setup)
        with self._borrowed(settings, setup, earlier_actors) as group:
            yield group.open(message, self._store(setup.population)), group.demand.actors

    @contextmanager
    def devices(self, settings: Cluster, setup: RunSetup) -> Iterator[DeviceMap | None]:
        """Lend the GPUs of a run's client actors for other work, or give None if it has none."""
        demand, _ = self._plan(settings, setup)
        if not demand.gpus:
            yield None
            return
        with self._borrowed(settings, setup, None) as group:
            yield group.compute

    @contextmanager
    def _borrowed(
        self, settings: Cluster, setup: RunSetup, earlier_actors: int | None
    ) -> Iterator[ActorGroup]:
        group = self._acquire(settings, setup, earlier_actors)
        try:
            yield group
        except RunError:
            # The actors are idle again, and well unless the error was CUDA's, which lasts.
            if group.demand.uses_gpus:
                group.close()
            else:
                self._release(group)
            raise
        except BaseException:
            group.close()
            raise
        self._release(group)

    def close(self) -> None:
        """End all idle actors, and let go of the stored rows."""
        self._take_idle(None)
        self._stored_population = {}
        if self._row_reader:
            ray.kill(self._row_reader)

    def _is_one_machine(self) -> bool:
        return not self._joined and len(ray.nodes()) == 1

    def _can_grow_to(self, settings: Cluster) -> Capacity | None:
        """Return what a joined cluster can grow to, if a cluster file says so."""
        if not self._joined:
            return None
        if settings.file:
            return cluster_file.capacity_of(Path(settings.file))
        launcher_file = Path.home() / LAUNCHER_FILE
        if launcher_file.exists() and "available_node_types" in cluster_file.read(launcher_file):
            return cluster_file.capacity_of(launcher_file)
        return None

    def _plan(
        self, settings: Cluster, setup: RunSetup, earlier_actors: int | None = None
    ) -> tuple[Demand, Capacity]:
        """Return what a run should ask for, and the capacity that this was chosen for."""
        count_gpus = settings.logical_gpus or not self._why_no_gpu
        whole = self._can_grow_to(settings) or current_capacity(count_gpus)
        demand, capacity = plan_run(settings, whole, setup, self._server_trains, earlier_actors)
        remark = remark_on(settings, whole, demand)
        if remark and remark not in self._remarks:
            self._remarks.add(remark)
            self._say(remark)

        may_do_without_client_actors = (
            settings.actors == "auto"
            and earlier_actors in (None, 1)
            and not self._joined
            and not demand.uses_gpus
        )
        if may_do_without_client_actors and is_small(setup):
            demand = replace(demand, actors=1, clients_in_server=True)
        return demand, capacity

    def _store(self, population: Population) -> Any:
        """Return a reference to a population in the object store.

        Only the latest is kept, since runs that share rows come one after another.
        """
        with self._lock:
            if population not in self._stored_population:
                message = serialisation.dumps_shared(self._for_actors(population))
                self._stored_population = {population: ray.put(message)}
            return self._stored_population[population]

    def _for_actors(self, population: Population) -> Population:
        """Return a copy of a population, without what it has cached, that any node can read."""
        if isinstance(population.inputs.stored, RowFile) and not self._is_one_machine():
            self._row_reader = self._row_reader or row_reader.start()
            return row_reader.served_by(self._row_reader, population)
        return replace(population)

    def _release(self, group: ActorGroup) -> None:
        with self._lock:
            self._idle.append(group)

    def _take_idle(self, demand: Demand | None) -> ActorGroup | None:
        """Return an idle group with this demand. If there is none, end the others to make room."""
        with self._lock:
            for group in self._idle:
                if group.demand == demand:
                    self._idle.remove(group)
                    return group
            while self._idle:
                self._idle.pop().close()
        return None

    def _acquire(
        self, settings: Cluster, setup: RunSetup, earlier_actors: int | None
    ) -> ActorGroup:
        """Return a started group for a run: an idle one, or a new one once it has its resources."""
        began = time.monotonic()
        next_progress = 0.0
        is_growing = False
        pending: ActorGroup | None = None
        try:
            while not self._stop.is_set():
                # The run is planned anew each time, since a lost node stays listed for a while.
                demand, capacity = self._plan(settings, setup, earlier_actors)
                waited = time.monotonic() - began
                if not capacity.copies(demand):
                    has_unknown_limit = self._joined and not self._can_grow_to(settings)
                    is_growing = has_unknown_limit and (is_growing or _is_launching_nodes())
                    is_early = waited <= min(AUTOSCALER_SECONDS, settings.wait)
                    if not is_growing and not (has_unknown_limit and is_early):
                        raise never_fits(demand, capacity)

                if pending and pending.demand != demand and not is_growing:
                    pending.close()
                    pending = None
                idle = self._take_idle(demand)
                if idle:
                    if pending:
                        pending.close()
                    return idle
                pending = pending or ActorGroup(demand, self._stop)
                if pending.placement.wait(1):
                    _start(pending, settings)
                    return pending

                if waited > settings.wait:
                    raise _waited_too_long(demand, settings)
                if waited >= next_progress:
                    self._say(_progress(pending.demand, waited, settings))
                    next_progress = waited + PROGRESS_SECONDS
            raise KeyboardInterrupt
        except BaseException:
            if pending:
                pending.close()
            raise


def _start(group: ActorGroup, settings: Cluster) -> None:
    """Start a group's actors, and refuse GPUs that they cannot use."""
    problems = group.start(max(settings.wait, START_SECONDS))
    if problems and not settings.logical_gpus:
        raise InputError(
            f"Ray gave an actor a GPU, but {problems[0]}. Mend that node's torch or driver, or set"
            " cluster.gpus_per_actor=0 to train on CPUs."
        )


def _progress(demand: Demand, waited: float, settings: Cluster) -> str:
    return f"Waiting for {demand} ({waited:.0f} of {settings.wait:g} s). Up: {current_capacity()}."


def _waited_too_long(demand: Demand, settings: Cluster) -> RunError:
    return RunError(
        f"After cluster.wait = {settings.wait:g} s, {demand} still wait. Up: {current_capacity()}."
    )
