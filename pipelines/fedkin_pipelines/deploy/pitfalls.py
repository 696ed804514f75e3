"""Mistakes that a schema allows, and that show only once a cluster is up and paid for."""

import math
import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from fedkin_actors import cluster_file
from fedkin_actors.capacity import Capacity


class Pitfall(NamedTuple):
    words: str
    fatal: bool = True
    """Else it only costs time."""


def _of_image(image: str) -> Iterator[Pitfall]:
    name, _, tag = image.rpartition("/")[2].partition(":")
    if tag in ("", "latest"):
        yield Pitfall(
            f"The image {image} has no fixed tag, so it is pulled anew even where it is loaded. Give it one."
        )
    elif re.search(r"-py3(9|10)\b", tag) or (name == "python" and re.match(r"3\.(\d|10)\b", tag)):
        yield Pitfall(f"The image {image} has a Python before 3.11.")
    elif name.startswith("ray") and re.match(r"\d+\.\d+", tag):
        yield from _of_version(tag, f"The image {image}")


def _of_version(given: str, what: str) -> Iterator[Pitfall]:
    if given.split(".")[:2] != version("ray").split(".")[:2]:
        yield Pitfall(f"{what} has another Ray than the {version('ray')} that fedkin installs.")


def _images(tree: Any) -> Iterator[str]:
    for key, value in (
        tree.items()
        if isinstance(tree, dict)
        else enumerate(tree)
        if isinstance(tree, list)
        else ()
    ):
        yield from [value] if key == "image" and isinstance(value, str) else _images(value)


def of_manifest(content: dict[str, Any], room: Capacity | None) -> Iterator[Pitfall]:
    for image in dict.fromkeys(_images(content)):
        yield from _of_image(image)
    if room and (spec := cluster_file.kuberay_spec(content)):
        if (spec.get("authOptions") or {}).get("mode") != "token" and "RAY_AUTH_" not in repr(
            spec.get("headGroupSpec")
        ):
            yield Pitfall(
                "Ray's head aborts without a token. Add `authOptions: {mode: token}` (KubeRay 1.5.1 or later)."
            )
        for group in spec.get("workerGroupSpecs", ()):
            if group.get("minReplicas", 0) > group.get("maxReplicas", math.inf):
                yield Pitfall(f"{group.get('groupName')} has more minReplicas than maxReplicas.")
        if not any(kind.cpus * kind.count for kind in room.nodes):
            yield Pitfall("No node offers a CPU, so no client can run. Check workerGroupSpecs.")
        if "rayVersion" in spec:
            yield from _of_version(str(spec["rayVersion"]), "rayVersion")


def of_dockerfile(text: str) -> Iterator[Pitfall]:
    last = re.split(r"(?im)^FROM\s", re.sub(r"(?m)^\s*#.*", "", text))[-1]
    stages = re.findall(r"(?im)^FROM\s.*\sAS\s+(\S+)", text)
    for image in re.findall(r"(?im)^FROM\s+(?:--\S+\s+)?([^\s$]+)(?!\S)", text):
        yield from _of_image(image) if image not in stages else ()
    bare = re.match(r".*(slim|alpine|ubuntu|debian|-runtime|-base)", last)
    if bare and not re.search(r"\b(gcc|build-essential|build-base|clang)\b", last):
        yield Pitfall(
            "The image has no C compiler, so the kernels are off. Install gcc and libc6-dev.",
            fatal=False,
        )


def of_launcher(content: dict[str, Any]) -> Iterator[Pitfall]:
    for name, kind in content["available_node_types"].items():
        role, gpus = (
            "head" if name == content["head_node_type"] else "worker",
            kind["resources"].get("GPU"),
        )
        docker = (content.get("docker") or {}) | (kind.get("docker") or {})
        image, own = docker.get(f"{role}_image") or docker.get("image"), f"{role}_setup_commands"
        # A node type's own commands replace the shared ones too.
        commands = " ".join(
            kind.get(own, [*content.get("setup_commands", ()), *content.get(own, ())])
        )
        for_cpu = bool(re.search(r"whl/cpu|\+cpu", commands))
        yield from _of_image(image) if image else ()
        old = re.search(
            r"^$|latest_dlami|ubuntu-(18|20)\.04", kind.get("node_config", {}).get("ImageId", "")
        )
        if gpus and old and content["provider"]["type"] == "aws":
            yield Pitfall(
                f"{name} needs an ImageId with NVIDIA's driver 580 or later. Ray's default is of 2023."
            )
        if kind.get("min_workers", 0) > kind.get("max_workers", math.inf):
            yield Pitfall(f"{name} has more min_workers than max_workers.")
        if gpus and for_cpu:
            yield Pitfall(f"{name} has a GPU, and installs torch for CPUs.")
        if not gpus and re.search(r"-(gpu|cu\d+)$", image or ""):
            yield Pitfall(f"{name} has no GPU, and fetches the CUDA image {image}.", fatal=False)
        if not gpus and not for_cpu and re.search(r"pip install.*(fedkin|torch)", commands):
            yield Pitfall(
                f"{name} has no GPU, and fetches 3 GB of CUDA. Install torch for CPUs first.",
                fatal=False,
            )
