"""What a Ray launcher's cluster file can grow to."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import yaml

from fedkin.core.errors import InputError
from fedkin_actors.capacity import Capacity, Nodes


def read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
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
            read(path), json.loads((Path(ray.origin).parent / "autoscaler/ray-schema.json").read_text())
        )
    except jsonschema.ValidationError as error:
        raise InputError(f"{path}, at {error.json_path}: {error.message}") from error


def capacity_of(path: Path) -> Capacity:
    content, nodes = read(path), []
    kinds, head = content.get("available_node_types"), content.get("head_node_type")
    if not isinstance(kinds, dict) or head not in kinds:
        raise InputError(f"{path} needs available_node_types, with its head_node_type among them.")
    limit = content.get("max_workers", 2)  # the launcher's default
    for name, kind in kinds.items():
        resources = kind.get("resources") or {}
        if "CPU" not in resources:
            raise InputError(f"{path}: give {name} `resources` with CPU and GPU; only the cloud knows them otherwise.")
        count = 1 if name == head else min(kind.get("max_workers", limit), limit)
        nodes.append(Nodes(name, resources["CPU"], int(resources.get("GPU", 0)), count))
    return Capacity(nodes, limit + bool(kinds[head]["resources"]["CPU"]))
