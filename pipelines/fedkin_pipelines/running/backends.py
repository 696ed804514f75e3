"""Where a run's server and clients live: on Ray, or in this process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

import torch

from fedkin.core.devices import why_no_gpu
from fedkin.core.threads import threads
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin_actors import startup
from fedkin_actors.settings import Cluster


class Backend(Protocol):
    def side_by_side(self, settings: Cluster, setup: RunSetup) -> int: ...

    def lease(
        self, settings: Cluster, setup: RunSetup, before: int | None
    ) -> AbstractContextManager[tuple[Server, int]]:
        """A run's `Server` or its stand-in, and the number of hosts. `before` is that number in a resumed run."""


class InProcess:
    def side_by_side(self, settings: Cluster, setup: RunSetup) -> int:
        return 1

    @contextmanager
    def lease(
        self, settings: Cluster, setup: RunSetup, before: int | None
    ) -> Iterator[tuple[Server, int]]:
        clients = len(setup.population.names)
        count = (
            settings.actors
            if isinstance(settings.actors, int)
            else clients
            if settings.actors != "auto"
            else before
        )
        device = "cuda" if settings.gpus_per_actor and not why_no_gpu() else "cpu"
        cores = (
            1
            if settings.cpus_per_actor == "auto" or setup.train.engine == "eager"
            else settings.cpus_per_actor
        )
        hosts = LocalHosts(setup, min(count or 1, clients), device)
        with threads(max(1, int(cores))):
            yield Server(setup, hosts, device, torch.get_num_threads()), len(hosts)


def connect(
    stack: ExitStack,
    settings: Cluster,
    teachers: bool,
    stop: threading.Event,
    say: Callable[[str], None],
) -> Backend:
    """The backend lives until `stack` closes."""
    if settings.backend == "inprocess":
        return InProcess()
    address = startup.address_of(settings.address)
    say(f"Connecting to Ray at {address}." if address else "Starting Ray.")
    stack.enter_context(startup.connected(address))
    from fedkin_actors.actor_pool import ActorPool

    pool = ActorPool(bool(address), teachers, stop, say)
    stack.callback(pool.close)
    return pool
