"""`fedkin cluster check`: whether an experiment fits what a cluster file can grow to."""

from collections import Counter
from pathlib import Path

from fedkin.api.method import traits_of
from fedkin_actors import capacity, cluster_file
from fedkin_pipelines.planning.experiment import Experiment


def split_arguments(arguments: list[str]) -> tuple[Path, list[str]]:
    """The cluster file, and the arguments that describe the experiment. A lone config uses ./cluster.yaml."""
    first, default = Path(arguments[0]) if arguments else None, Path("cluster.yaml")
    if first is None or ("=" in arguments[0] and not first.exists()):
        return default, arguments
    is_config = {"provider", "cluster_name", "available_node_types"}.isdisjoint(cluster_file.read(first))
    return (default, arguments) if is_config and default.exists() else (first, arguments[1:])


def describe(file: Path) -> str:
    cluster_file.validate(file)
    return f"{file} is valid. It can grow to {cluster_file.capacity_of(file)}."


def fit(file: Path, experiment: Experiment) -> str:
    room, specs = cluster_file.capacity_of(file), experiment.specs
    teachers = any(traits_of(spec.setup.method).trains_on_server for spec in specs)
    sizes = [(spec.config.cluster, len(spec.setup.population.names)) for spec in specs]
    lines = []
    for demand, runs in Counter(capacity.demand_for(s, room, n, teachers, None) for s, n in sizes).items():
        if not room.copies(demand):
            raise capacity.never_fits(demand, room)
        nodes = room.nodes_for(demand)
        kinds = ", ".join(f"{count} × {name}" for name, count in Counter(nodes).items())
        together = min(runs, room.copies(demand))
        lines.append(
            f"It fits: a run takes {demand}, on {len(nodes)} node(s) ({kinds}). {together} of {runs} run(s) go at once."
        )
    return "\n".join(lines)
