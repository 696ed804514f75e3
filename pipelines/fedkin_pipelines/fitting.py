"""`fedkin cluster check`: whether an experiment fits what a cluster file can grow to."""

from collections import Counter
from pathlib import Path

from fedkin.method import traits_of
from fedkin_actors import capacity, cluster_file
from fedkin_pipelines.experiment import Experiment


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
    room, jobs = cluster_file.capacity_of(file), experiment.jobs
    teachers = any(traits_of(job.setup.method).trains_on_server for job in jobs)
    sizes = [(job.config.cluster, len(job.setup.population.names)) for job in jobs]
    lines = []
    for request, runs in Counter(capacity.request_for(s, room, n, teachers, None) for s, n in sizes).items():
        if not room.copies(request):
            raise capacity.never_fits(request, room)
        nodes = room.nodes_for(request)
        kinds = ", ".join(f"{count} × {name}" for name, count in Counter(nodes).items())
        together = min(runs, room.copies(request))
        lines.append(
            f"It fits: a run takes {request}, on {len(nodes)} node(s) ({kinds})."
            f" {together} of {runs} run(s) go at once."
        )
    return "\n".join(lines)
