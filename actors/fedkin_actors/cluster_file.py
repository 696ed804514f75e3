"""Reads what a cluster can grow to from a file of Ray's launcher, or from a KubeRay manifest."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import yaml

from fedkin.core.errors import InputError
from fedkin_actors.capacity import Capacity, NodeType

LAUNCHER_MAX_WORKERS = 2
"""What the launcher takes if a file has no `max_workers`."""


def read(path: Path) -> dict[str, Any]:
    """Return the content of a cluster file, or raise `InputError`.

    A manifest may have several documents, such as a Namespace beside the cluster. The first that
    names an image is taken.
    """
    try:
        documents = [part for part in yaml.safe_load_all(path.read_bytes()) if part is not None]
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the cluster file {path}: {error}") from error
    content = max(documents, key=lambda document: "image" in repr(document), default=None)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a cluster file.")
    return content


def launcher_schema() -> dict[str, Any] | None:
    """Return the schema of launcher files that ships with Ray, or None if this Ray has none.

    Ray is not imported for it.
    """
    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    path = Path(ray.origin).parent / "autoscaler" / "ray-schema.json"
    return json.loads(path.read_text()) if path.exists() else None


def validate(path: Path, schema: dict[str, Any]) -> None:
    """Raise `InputError` unless a cluster file keeps to a JSON schema."""
    import jsonschema

    try:
        jsonschema.validate(read(path), schema)
    except jsonschema.ValidationError as error:
        raise InputError(f"{path}, at {error.json_path}: {error.message}") from error


def kuberay_spec(content: dict[str, Any]) -> dict[str, Any] | None:
    """Return the part of a RayCluster or RayJob that describes the cluster, if there is one."""
    spec = content.get("spec") or {}
    return spec if content.get("kind") == "RayCluster" else spec.get("rayClusterSpec")


def capacity_of(path: Path) -> Capacity:
    """Return what the cluster in a file can grow to, or raise `InputError` if it does not say."""
    content = read(path)
    spec = kuberay_spec(content)
    return _kuberay_capacity(path, spec) if spec else _launcher_capacity(path, content)


def _whole_cpus(quantity: str) -> int:
    """Round up a Kubernetes quantity, such as `1.5` or `1500m`."""
    if quantity.endswith("m"):
        return math.ceil(float(quantity.removesuffix("m")) / 1000)
    return math.ceil(float(quantity))


def _pod_type(name: str, group: dict[str, Any], count: int) -> NodeType:
    """Return the size of a group's pods. What Ray is told wins over the container's limits."""
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    start_parameters = group.get("rayStartParams") or {}
    cpus = start_parameters.get("num-cpus", limits.get("cpu"))
    gpus = start_parameters.get("num-gpus", limits.get("nvidia.com/gpu", 0))
    return NodeType(name, _whole_cpus(str(cpus)), int(gpus), count)


def _kuberay_capacity(path: Path, spec: dict[str, Any]) -> Capacity:
    count_key = "maxReplicas" if spec.get("enableInTreeAutoscaling") else "replicas"
    try:
        workers = [
            _pod_type(group["groupName"], group, group[count_key])
            for group in spec.get("workerGroupSpecs", ())
        ]
        return Capacity([_pod_type("head", spec["headGroupSpec"], 1), *workers])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: each group needs its {count_key} and its container's CPU limit ({error!r})."
        ) from error


def _launcher_capacity(path: Path, content: dict[str, Any]) -> Capacity:
    node_types = content.get("available_node_types")
    head = content.get("head_node_type")
    if not isinstance(node_types, dict) or head not in node_types:
        raise InputError(
            f"{path} describes no cluster: it needs available_node_types, with its head_node_type."
        )
    max_workers = content.get("max_workers", LAUNCHER_MAX_WORKERS)
    nodes = []
    for name, node_type in node_types.items():
        resources = node_type.get("resources") or {}
        if "CPU" not in resources:
            raise InputError(
                f"{path}: give {name} `resources` with CPU and GPU;"
                " only the cloud knows them otherwise."
            )
        count = 1 if name == head else min(node_type.get("max_workers", max_workers), max_workers)
        nodes.append(NodeType(name, resources["CPU"], int(resources.get("GPU", 0)), count))
    head_can_train = bool(node_types[head]["resources"]["CPU"])
    return Capacity(nodes, max_workers + 1 if head_can_train else max_workers)
