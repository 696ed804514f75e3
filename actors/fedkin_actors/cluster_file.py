"""What a Ray launcher's file, or a KubeRay manifest, can grow to."""

import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import yaml

from fedkin.core.errors import InputError
from fedkin_actors.capacity import Capacity, Nodes


def read(path: Path) -> dict[str, Any]:
    try:
        found = [
            document for document in yaml.safe_load_all(path.read_bytes()) if document is not None
        ]
        content = max(
            found, key=lambda document: "image" in repr(document), default=None
        )  # beside a Namespace, say
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the cluster file {path}: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a cluster file.")
    return content


def validate(path: Path) -> None:
    """Against the schema that ships with Ray, without importing Ray."""
    import jsonschema

    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    try:
        jsonschema.validate(
            read(path),
            json.loads((Path(ray.origin).parent / "autoscaler/ray-schema.json").read_text()),
        )
    except jsonschema.ValidationError as error:
        raise InputError(f"{path}, at {error.json_path}: {error.message}") from error


def kuberay_spec(content: dict[str, Any]) -> dict[str, Any] | None:
    spec = content.get("spec") or {}
    return spec if content.get("kind") == "RayCluster" else spec.get("rayClusterSpec")


def _pods(name: str, group: dict[str, Any], count: int) -> Nodes:
    limits, told = (
        group["template"]["spec"]["containers"][0]["resources"]["limits"],
        group.get("rayStartParams") or {},
    )
    cpus = str(told.get("num-cpus", limits.get("cpu")))
    whole = math.ceil(float(cpus[:-1]) / 1000 if cpus.endswith("m") else float(cpus))
    return Nodes(name, whole, int(told.get("num-gpus", limits.get("nvidia.com/gpu", 0))), count)


def _of_kuberay(path: Path, spec: dict[str, Any]) -> Capacity:
    most = "maxReplicas" if spec.get("enableInTreeAutoscaling") else "replicas"
    try:
        workers = [
            _pods(group["groupName"], group, group[most])
            for group in spec.get("workerGroupSpecs", ())
        ]
        return Capacity([_pods("head", spec["headGroupSpec"], 1), *workers])
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: each group needs its {most} and its container's CPU limit ({error!r})."
        ) from error


def capacity_of(path: Path) -> Capacity:
    content, nodes = read(path), []
    if spec := kuberay_spec(content):
        return _of_kuberay(path, spec)
    kinds, head = content.get("available_node_types"), content.get("head_node_type")
    if not isinstance(kinds, dict) or head not in kinds:
        raise InputError(
            f"{path} describes no cluster: it needs available_node_types, with its head_node_type."
        )
    limit = content.get("max_workers", 2)  # the launcher's default
    for name, kind in kinds.items():
        resources = kind.get("resources") or {}
        if "CPU" not in resources:
            raise InputError(
                f"{path}: give {name} `resources` with CPU and GPU; only the cloud knows them otherwise."
            )
        count = 1 if name == head else min(kind.get("max_workers", limit), limit)
        nodes.append(Nodes(name, resources["CPU"], int(resources.get("GPU", 0)), count))
    return Capacity(nodes, limit + bool(kinds[head]["resources"]["CPU"]))
