"""The `cluster` section of a config."""

from dataclasses import dataclass
from typing import Literal

from fedkin.core.options import option


@dataclass(frozen=True)
class Cluster:
    """Where a run's server and clients live, and what resources they take."""

    backend: Literal["ray", "inprocess", "sites"] = option(
        "ray", "`inprocess` needs no Ray, and suits debuggers. `sites` are real ones."
    )
    address: str | None = option(
        None,
        "A running Ray; null takes RAY_ADDRESS, else starts one on loopback."
        " `sites`: the admin folder.",
    )
    file: str | None = option(
        None, "The cluster.yaml that says what the cluster at `address` can grow to."
    )
    actors: int | Literal["auto", "per-client"] = option(
        "auto", "Client actors of one run.", least=1
    )
    cpus_per_actor: float | Literal["auto"] = option(
        "auto", "`auto` is 1, or down to 0.1 to fit `actors`.", least=0.01
    )
    gpus_per_actor: float | Literal["auto"] = option(
        "auto", "A fraction of one GPU; 0 for none.", least=0, most=1
    )
    server_gpus: float | Literal["auto"] = option(
        "auto", "`auto`: a share if it trains teachers.", least=0, most=1
    )
    device: str | None = option(
        None,
        "`inprocess`: the torch device, such as `cuda:1`; null chooses as `gpus_per_actor` does.",
    )
    wait: float = option(
        600, "Seconds to wait for resources, or for sites that a run cannot do without.", least=0
    )
    secrets: tuple[str, ...] = option(
        (), "Environment variables such as HF_TOKEN that the actors are to get. Others stay here."
    )
    retries: int = option(
        5, "How often in a row a run may lose an actor without getting further.", least=0
    )
    state_mb: float = option(
        256, "Private state that an actor keeps in memory; the rest spills to disk.", least=0
    )
    logical_gpus: bool = option(
        False, "Let actors train on CPUs where torch cannot use their GPUs, to rehearse."
    )
    deadline: float = option(
        120, "`sites`: seconds for an answer, after which a site misses the round.", above=0
    )
    quorum: int | None = option(
        None, "`sites`: with fewer of them there, a run waits; null is over half.", least=1
    )
