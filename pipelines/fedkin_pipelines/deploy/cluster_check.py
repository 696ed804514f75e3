"""`fedkin cluster check`: whether a cluster file will work, and whether an experiment fits it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from fedkin.api.method import traits_of
from fedkin.core.errors import InputError
from fedkin_actors import cluster_file
from fedkin_actors.capacity import (
    Capacity,
    Demand,
    has_pretrained_base,
    never_fits,
    plan_run,
    remark_on,
)
from fedkin_pipelines.deploy import pitfalls
from fedkin_pipelines.deploy.pitfalls import Pitfall
from fedkin_pipelines.planning.experiment import Experiment

DEFAULT_FILE = Path("cluster.yaml")
CLUSTER_KEYS = {"provider", "cluster_name", "available_node_types", "apiVersion"}
"""A YAML file with any of these keys is a cluster file, and no config."""


def split_arguments(arguments: list[str]) -> tuple[Path, list[str]]:
    """Return the cluster file, and the arguments that describe the experiment.

    If the arguments name no cluster file, it is cluster.yaml in the working folder.
    """
    if not arguments:
        return DEFAULT_FILE, arguments
    first = Path(arguments[0])
    is_override = "=" in arguments[0] and not first.exists()
    if is_override or (_is_config(first) and DEFAULT_FILE.exists()):
        return DEFAULT_FILE, arguments
    return first, arguments[1:]


def describe(file: Path, note: Callable[[str], None]) -> str:
    """Check a launcher's file, a Kubernetes manifest or a Dockerfile.

    Args:
        file: The file to check.
        note: Is called with each pitfall that only costs time.

    Returns:
        A line which says that the file is valid, and what its cluster can grow to.

    Raises:
        InputError: If the cluster would not work.
    """
    detected, capacity = _inspect(file, note)
    fatal = []
    for pitfall in dict.fromkeys(detected):
        if pitfall.fatal:
            fatal.append(pitfall.message)
        else:
            note(pitfall.message)
    if fatal:
        raise InputError(f"{file}: {' '.join(fatal)}")
    if capacity:
        return f"{file} is valid. It can grow to {capacity}."
    return f"{file} is valid."


def fit(file: Path, experiment: Experiment) -> str:
    """Say how an experiment's runs would be placed, in a line for each size of run.

    Raises:
        InputError: If a run does not fit the cluster in `file`.
    """
    capacity = cluster_file.capacity_of(file)
    extra_remark = None
    if any(has_pretrained_base(spec.setup) for spec in experiment.specs):
        extra_remark = _check_pretrained_extra(file)
    server_trains = any(traits_of(spec.setup.method).trains_on_server for spec in experiment.specs)
    demands: Counter[Demand] = Counter()
    remarks: dict[str | None, None] = {extra_remark: None}
    for spec in experiment.specs:
        settings = spec.config.cluster
        demand, _ = plan_run(settings, capacity, spec.setup, server_trains)
        demands[demand] += 1
        remarks[remark_on(settings, capacity, demand)] = None
    placements = [_placement(demand, runs, capacity) for demand, runs in demands.items()]
    return "\n".join([*placements, *filter(None, remarks)])


def _check_pretrained_extra(file: Path) -> str | None:
    """Refuse nodes that install fedkin without the extra. For an image, return a reminder of it."""
    content = cluster_file.read(file)
    commands = json.dumps(content, default=str)
    if re.search(r"pip3? [^\"]*(pretrained|transformers)", commands):
        return None
    needs = "A pretrained model needs fedkin's `pretrained` extra on every node"
    if "apiVersion" in content or content.get("docker"):
        return f"{needs}. See that the image has it."
    raise InputError(
        f"{needs}, and no setup command in {file} installs it. Add one:"
        " pip install transformers peft timm datasets"
    )


def _is_dockerfile(file: Path) -> bool:
    return "dockerfile" in file.name.lower() and file.is_file()


def _is_config(file: Path) -> bool:
    return not _is_dockerfile(file) and CLUSTER_KEYS.isdisjoint(cluster_file.read(file))


def _inspect(file: Path, note: Callable[[str], None]) -> tuple[Iterable[Pitfall], Capacity | None]:
    """Return a file's pitfalls, and its capacity if it describes a cluster."""
    if _is_dockerfile(file):
        return pitfalls.of_dockerfile(file.read_text(errors="replace")), None
    content = cluster_file.read(file)
    if "apiVersion" in content:
        capacity = cluster_file.capacity_of(file) if cluster_file.kuberay_spec(content) else None
        return pitfalls.of_manifest(content, capacity), capacity
    schema = cluster_file.launcher_schema()
    if schema:
        cluster_file.validate(file, schema)
    else:
        note("This Ray ships no schema of cluster files, so the file's keys are not checked.")
    return pitfalls.of_launcher(content), cluster_file.capacity_of(file)


def _placement(demand: Demand, runs: int, capacity: Capacity) -> str:
    copies = capacity.copies(demand)
    if not copies:
        raise never_fits(demand, capacity)
    nodes = capacity.nodes_for(demand)
    node_types = ", ".join(f"{count} × {name}" for name, count in Counter(nodes).items())
    return (
        f"It fits: a run takes {demand}, on {len(nodes)} node(s) ({node_types})."
        f" {min(runs, copies)} of {runs} run(s) go at once."
    )
