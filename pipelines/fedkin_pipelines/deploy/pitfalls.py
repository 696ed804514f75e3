"""Mistakes that a schema allows, and that show only once a cluster is up and paid for."""

import math
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from fedkin_actors import cluster_file
from fedkin_actors.capacity import Capacity

OLD_AWS_IMAGE = re.compile(r"^$|latest_dlami|ubuntu-(18|20)\.04")
"""Matches an ImageId that is unset, or whose NVIDIA driver is too old."""


class Pitfall(NamedTuple):
    """A mistake in a file. One that is not `fatal` only costs time."""

    message: str
    fatal: bool = True


def of_manifest(content: dict[str, Any], capacity: Capacity | None) -> Iterator[Pitfall]:
    """Yield the pitfalls of a Kubernetes manifest. It has a `capacity` if it starts a Ray."""
    for image in dict.fromkeys(_images_in(content)):
        yield from _of_image(image)
    spec = cluster_file.kuberay_spec(content)
    if capacity and spec:
        yield from _of_kuberay_cluster(spec, capacity)


def of_dockerfile(text: str) -> Iterator[Pitfall]:
    """Yield the pitfalls of a Dockerfile."""
    stage_names = re.findall(r"(?im)^FROM\s.*\sAS\s+(\S+)", text)
    for image in re.findall(r"(?im)^FROM\s+(?:--\S+\s+)?([^\s$]+)(?!\S)", text):
        if image not in stage_names:
            yield from _of_image(image)

    without_comments = re.sub(r"(?m)^\s*#.*", "", text)
    last_stage = re.split(r"(?im)^FROM\s", without_comments)[-1]
    has_bare_base = re.match(r".*(slim|alpine|ubuntu|debian|-runtime|-base)", last_stage)
    installs_compiler = re.search(r"\b(gcc|build-essential|build-base|clang)\b", last_stage)
    if has_bare_base and not installs_compiler:
        yield Pitfall(
            "The image has no C compiler, so the kernels are off. Install gcc and libc6-dev.",
            fatal=False,
        )


def of_launcher(content: dict[str, Any]) -> Iterator[Pitfall]:
    """Yield the pitfalls of a file for Ray's launcher, which must keep to Ray's schema."""
    for name in content["available_node_types"]:
        yield from _of_node_type(content, name)


def _images_in(tree: Any) -> Iterator[str]:
    """Yield the value of every `image` key, at any depth."""
    if isinstance(tree, list):
        for item in tree:
            yield from _images_in(item)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if key == "image" and isinstance(value, str):
                yield value
            else:
                yield from _images_in(value)


def _has_old_python(name: str, tag: str) -> bool:
    if re.search(r"-py3(9|10)\b", tag):
        return True
    return name == "python" and bool(re.match(r"3\.(\d|10)\b", tag))


def _of_image(image: str) -> Iterator[Pitfall]:
    name, _, tag = image.rpartition("/")[2].partition(":")
    if tag in ("", "latest"):
        yield Pitfall(
            f"The image {image} has no fixed tag, so it is pulled anew even where it is loaded."
            " Give it one."
        )
    elif _has_old_python(name, tag):
        yield Pitfall(f"The image {image} has a Python before 3.11.")
    elif name.startswith("ray") and re.match(r"\d+\.\d+", tag):
        yield from _of_ray_version(tag, f"The image {image}")


def _of_ray_version(ray_version: str, subject: str) -> Iterator[Pitfall]:
    installed = version("ray")
    if ray_version.split(".")[:2] != installed.split(".")[:2]:
        yield Pitfall(f"{subject} has another Ray than the {installed} that fedkin installs.")


def _of_kuberay_cluster(spec: dict[str, Any], capacity: Capacity) -> Iterator[Pitfall]:
    gets_token_from_kuberay = (spec.get("authOptions") or {}).get("mode") == "token"
    if not gets_token_from_kuberay and "RAY_AUTH_" not in repr(spec.get("headGroupSpec")):
        yield Pitfall(
            "Ray's head aborts without a token."
            " Add `authOptions: {mode: token}` (KubeRay 1.5.1 or later)."
        )
    for group in spec.get("workerGroupSpecs", ()):
        if group.get("minReplicas", 0) > group.get("maxReplicas", math.inf):
            yield Pitfall(f"{group.get('groupName')} has more minReplicas than maxReplicas.")
    if not any(node.cpus * node.count for node in capacity.nodes):
        yield Pitfall("No node offers a CPU, so no client can run. Check workerGroupSpecs.")
    if "rayVersion" in spec:
        yield from _of_ray_version(str(spec["rayVersion"]), "rayVersion")


def _docker_image(content: dict[str, Any], node_type: dict[str, Any], role: str) -> str | None:
    docker = (content.get("docker") or {}) | (node_type.get("docker") or {})
    return docker.get(f"{role}_image") or docker.get("image")


def _setup_commands(content: dict[str, Any], node_type: dict[str, Any], role: str) -> str:
    """Return all that sets a node up. A node type's commands replace the shared ones too."""
    key = f"{role}_setup_commands"
    shared = [*content.get("setup_commands", ()), *content.get(key, ())]
    return " ".join(node_type.get(key, shared))


def _of_node_type(content: dict[str, Any], name: str) -> Iterator[Pitfall]:
    node_type = content["available_node_types"][name]
    role = "head" if name == content["head_node_type"] else "worker"
    has_gpu = bool(node_type["resources"].get("GPU"))
    image = _docker_image(content, node_type, role)
    commands = _setup_commands(content, node_type, role)
    installs_torch_for_cpus = bool(re.search(r"whl/cpu|\+cpu", commands))
    machine_image = node_type.get("node_config", {}).get("ImageId", "")

    if image:
        yield from _of_image(image)
    if has_gpu and OLD_AWS_IMAGE.search(machine_image) and content["provider"]["type"] == "aws":
        yield Pitfall(
            f"{name} needs an ImageId with NVIDIA's driver 580 or later. Ray's default is of 2023."
        )
    if node_type.get("min_workers", 0) > node_type.get("max_workers", math.inf):
        yield Pitfall(f"{name} has more min_workers than max_workers.")
    if has_gpu:
        if installs_torch_for_cpus:
            yield Pitfall(f"{name} has a GPU, and installs torch for CPUs.")
        return
    if image and re.search(r"-(gpu|cu\d+)$", image):
        yield Pitfall(f"{name} has no GPU, and fetches the CUDA image {image}.", fatal=False)
    if not installs_torch_for_cpus and re.search(r"pip install.*(fedkin|torch)", commands):
        yield Pitfall(
            f"{name} has no GPU, and fetches 3 GB of CUDA. Install torch for CPUs first.",
            fatal=False,
        )
