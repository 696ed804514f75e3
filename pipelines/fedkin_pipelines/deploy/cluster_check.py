"""`fedkin cluster check`: whether a cluster file will work, and whether an experiment fits it."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin_actors import capacity, cluster_file
from fedkin_pipelines.deploy import pitfalls
from fedkin_pipelines.planning.experiment import Experiment


def split_arguments(arguments: list[str]) -> tuple[Path, list[str]]:
    """The cluster file, and the arguments that describe the experiment. A lone config uses ./cluster.yaml."""
    first, default = Path(arguments[0]) if arguments else None, Path("cluster.yaml")
    if first is None or ("=" in arguments[0] and not first.exists()):
        return default, arguments
    marks = {"provider", "cluster_name", "available_node_types", "apiVersion"}
    is_config = not _is_dockerfile(first) and marks.isdisjoint(cluster_file.read(first))
    return (default, arguments) if is_config and default.exists() else (first, arguments[1:])


def _is_dockerfile(file: Path) -> bool:
    return "dockerfile" in file.name.lower() and file.is_file()


def describe(file: Path, note: Callable[[str], None]) -> str:
    if _is_dockerfile(file):
        found, room = pitfalls.of_dockerfile(file.read_text(errors="replace")), None
    elif "apiVersion" in (content := cluster_file.read(file)):
        room = cluster_file.capacity_of(file) if cluster_file.kuberay_spec(content) else None
        found = pitfalls.of_manifest(content, room)
    else:
        cluster_file.validate(file)
        found, room = pitfalls.of_launcher(content), cluster_file.capacity_of(file)
    every = list(dict.fromkeys(found))
    for pitfall in (pitfall for pitfall in every if not pitfall.fatal):
        note(pitfall.words)
    if fatal := [pitfall.words for pitfall in every if pitfall.fatal]:
        raise InputError(f"{file}: {' '.join(fatal)}")
    return f"{file} is valid." + f" It can grow to {room}." * bool(room)


def fit(file: Path, experiment: Experiment) -> str:
    room, specs = cluster_file.capacity_of(file), experiment.specs
    teachers = any(traits_of(spec.setup.method).trains_on_server for spec in specs)
    sizes = [(spec.config.cluster, len(spec.setup.population.names)) for spec in specs]
    lines = []
    for demand, runs in Counter(
        capacity.demand_for(s, room.wanted_by(s), n, teachers, None) for s, n in sizes
    ).items():
        if not room.copies(demand):
            raise capacity.never_fits(demand, room)
        nodes = room.nodes_for(demand)
        kinds = ", ".join(f"{count} × {name}" for name, count in Counter(nodes).items())
        together = min(runs, room.copies(demand))
        lines.append(
            f"It fits: a run takes {demand}, on {len(nodes)} node(s) ({kinds}). {together} of {runs} run(s) go at once."
        )
    return "\n".join(lines)
