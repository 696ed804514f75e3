"""What a run asks of a cluster, and whether that fits. Nothing here talks to Ray."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedkin.core.errors import InputError
from fedkin.runtime.setup import RunSetup
from fedkin_actors.settings import Cluster

CPU_SHARES = (1.0, 0.5, 0.25, 0.2, 0.125, 0.1)
MOST_PER_GPU, AUTO_PER_GPU = 16, 4
SMALL_ROWS, SMALL_VALUES, SMALL_MODEL = 5000, 500_000, 512 << 10


@dataclass(frozen=True)
class Nodes:
    name: str
    cpus: float
    gpus: int
    count: int = 1

    def slots(self, cpus: float, gpus: float) -> int:
        """Actors on one node. A fraction never spans two devices."""
        by_cpu = int(self.cpus / cpus + 1e-9)
        return min(by_cpu, self.gpus * int(1 / gpus + 1e-9)) if gpus else by_cpu


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Nodes]
    limit: float = math.inf
    """The most nodes that may be up at once."""

    def _usable(self, cpus: float, gpus: float) -> list[Nodes]:
        """One entry for each node, the roomiest first. Work that needs no GPU leaves GPU nodes alone if it can."""
        every = [kind for kind in self.nodes if kind.slots(cpus, gpus) for _ in range(kind.count)]
        every.sort(key=lambda kind: (bool(kind.gpus and not gpus), -kind.slots(cpus, gpus)))
        return every[: int(min(self.limit, len(every)))]

    def wanted_by(self, settings: Cluster) -> "Capacity":
        """A run that sizes itself and takes no GPU rents no GPU node, if there are others."""
        plain = [kind for kind in self.nodes if not kind.gpus]
        frugal = (
            settings.actors == "auto"
            and not settings.gpus_per_actor
            and settings.server_gpus in ("auto", 0)
        )
        return (
            replace(self, nodes=plain)
            if frugal and any(kind.cpus * kind.count for kind in plain)
            else self
        )

    def slots(self, cpus: float, gpus: float) -> int:
        return sum(kind.slots(cpus, gpus) for kind in self._usable(cpus, gpus))

    def nodes_for(self, demand: "Demand") -> list[str]:
        names, left = [], demand.slots
        for kind in self._usable(demand.cpus, demand.gpus):
            if left > 0:
                names.append(kind.name)
                left -= kind.slots(demand.cpus, demand.gpus)
        return names

    def copies(self, demand: "Demand") -> int:
        """How many runs with this demand fit side by side."""
        if demand.server_gpus and not demand.gpus:
            servers = sum(kind.count * kind.gpus for kind in self.nodes) * int(
                1 / demand.server_gpus + 1e-9
            )
            return min(servers, self.slots(demand.cpus, 0) // demand.slots)
        return self.slots(demand.cpus, demand.gpus) // demand.slots

    def __str__(self) -> str:
        return (
            ", ".join(f"{kind.count} × ({kind.cpus:g} CPU, {kind.gpus} GPU)" for kind in self.nodes)
            or "no node"
        )


@dataclass(frozen=True)
class Demand:
    actors: int
    cpus: float
    gpus: float
    server_gpus: float
    teachers: bool
    inside: bool = False
    """Whether the one host of clients lives in the server's actor."""

    @property
    def slots(self) -> int:
        """The server's share of a GPU displaces actors."""
        return self.actors + (math.ceil(self.server_gpus / self.gpus - 1e-9) if self.gpus else 0)

    def __str__(self) -> str:
        server = f", and a server with {self.server_gpus:g} GPU" if self.server_gpus else ""
        return f"{self.actors} client actor(s) with {self.cpus:g} CPU and {self.gpus:g} GPU each{server}"


def demand_for(
    settings: Cluster, capacity: Capacity, clients: int, teachers: bool, before: int | None
) -> Demand:
    """The first choice that fits, else the plainest, which does not. `before` is a resumed run's number of actors."""
    asked = clients if settings.actors == "per-client" else settings.actors
    cpu_shares = CPU_SHARES if settings.cpus_per_actor == "auto" else (settings.cpus_per_actor,)
    has_gpus = any(kind.gpus and kind.count for kind in capacity.nodes)
    fractions = (
        [math.floor(1e4 / k) / 1e4 for k in range(1, MOST_PER_GPU + 1)] if has_gpus else [0.0]
    )
    gpu_shares = fractions if settings.gpus_per_actor == "auto" else [settings.gpus_per_actor]

    def choices(actors: int, cpus: Sequence[float], gpus: Sequence[float]) -> list[Demand]:
        found = [Demand(actors, c, g, 0, teachers) for c in cpus for g in gpus]
        if settings.server_gpus != "auto":
            return [replace(demand, server_gpus=settings.server_gpus) for demand in found]
        return [replace(demand, server_gpus=demand.gpus) for demand in found if teachers] + found

    if asked != "auto":
        tried = choices(min(asked, clients), cpu_shares, gpu_shares)
    else:
        tried = choices(before, cpu_shares, gpu_shares) if before else []
        tried += choices(clients, cpu_shares[:1], gpu_shares[:AUTO_PER_GPU])
        # One actor a slot. A single core cannot keep a GPU busy, so the most actors are best, on the largest shares.
        full = [
            replace(
                one, actors=max(1, min(clients, capacity.slots(one.cpus, one.gpus) - one.slots + 1))
            )
            for one in choices(1, cpu_shares[:1], gpu_shares[:AUTO_PER_GPU])
        ]
        tried += sorted(full, key=lambda demand: (not demand.server_gpus, -demand.actors))
    return next(
        (demand for demand in tried if capacity.copies(demand)), tried[-1 if asked == "auto" else 0]
    )


def is_small(setup: RunSetup) -> bool:
    """Whether a round is quicker than the messages between actors would be. It follows from the run's sizes alone."""
    rows = setup.train.epochs * len(setup.population.shares["train"].index)
    values = rows * math.prod(setup.population.inputs.stored.shape[1:])
    light = all(
        model.nbytes <= SMALL_MODEL and not model.rows_apart for model in setup.models.values()
    )
    return light and rows <= SMALL_ROWS and values <= SMALL_VALUES


def never_fits(demand: Demand, capacity: Capacity) -> InputError:
    return InputError(
        f"The run asks for {demand}. The cluster has at most {capacity}, with room for"
        f" {capacity.slots(demand.cpus, demand.gpus)} such actor(s)."
        " Change cluster.actors, cluster.cpus_per_actor, cluster.gpus_per_actor or cluster.server_gpus."
    )
