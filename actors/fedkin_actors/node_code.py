"""Sees that a cluster's nodes run the driver's own fedkin, and have the packages it needs."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fedkin.core.errors import InputError

ACTORS_PACKAGES = ("fedkin", "fedkin_actors")
PRETRAINED_EXTRA = ("transformers", "peft")


def runtime_env(packages: Sequence[str] = ACTORS_PACKAGES) -> dict[str, Any]:
    """Return the runtime environment with which Ray gives every worker these packages from here."""
    return {
        "py_modules": [importlib.import_module(package).__path__[0] for package in packages],
        "excludes": ["__pycache__"],
    }


class NodeCode(NamedTuple):
    """What one process has installed."""

    node: str
    release: str
    digest: str
    """A hash of the fedkin that it would import."""
    missing: list[str]


def inspector(needed: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that gives the fields of `NodeCode` in whichever process calls it.

    It travels by value and uses nothing of fedkin, since a node may have any release.
    """
    packages = ACTORS_PACKAGES

    def inspect(_: Any) -> tuple[Any, ...]:
        import hashlib
        import importlib.metadata
        import importlib.util
        import pathlib
        import socket

        digest = hashlib.sha256()
        for package in packages:
            folder = pathlib.Path(importlib.import_module(package).__path__[0])
            sources = [file for file in folder.rglob("[!.]*") if file.suffix in (".py", ".c", ".h")]
            for file in sorted(sources):
                digest.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
        installed = importlib.metadata.distributions(name="fedkin")
        release = next((each.version for each in installed), "of no known release")
        missing = [name for name in needed if not importlib.util.find_spec(name)]
        return socket.gethostname(), release, digest.hexdigest()[:12], missing

    return inspect


def require_alike(driver: NodeCode, node: NodeCode) -> None:
    """Raise `InputError` if a node would train by other code than the driver's, or not at all."""
    if node.digest != driver.digest:
        raise InputError(
            f"The node {node.node} has fedkin {node.release} (code {node.digest}), and this machine"
            f" has {driver.release} (code {driver.digest}). Install the same on both. Or let fedkin"
            " connect to Ray by itself, through cluster.address, and it sends its own code along."
        )
    if node.missing:
        raise InputError(
            f"The node {node.node} lacks {' and '.join(node.missing)}, which a pretrained model"
            " needs. Install fedkin's `pretrained` extra on every node."
        )
