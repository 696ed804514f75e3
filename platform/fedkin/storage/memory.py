"""Finds out how much memory this process may use, and refuses what would not fit in it."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from fedkin.core.errors import InputError

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
ALWAYS_FITS_BYTES = 1 << 24


def granted() -> int:
    """Return the bytes that this process and its children may use in all.

    That is the machine's memory, unless a container, a cgroup or a Slurm job grants less.
    """
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])


def available() -> int:
    """Return the bytes that the machine, the grant and this process's own limit still allow."""
    process = psutil.Process()
    used = process.memory_info()
    allowances = [psutil.virtual_memory().available, granted() - used.rss]
    if hasattr(psutil, "RLIMIT_AS"):  # Windows and macOS have no such limit.
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            allowances.append(address_space - used.vms)
    return min(allowances)


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup, and of each group that it lies in."""
    for line in _text_of(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 of cgroups has one tree for all controllers.
            tree, name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            tree, name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            limit = _text_of(tree / level / name)
            if limit.isdigit():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    """Yield what a Slurm job was granted on this node, which not every cluster puts in a cgroup."""
    per_node = _number_in("SLURM_MEM_PER_NODE")
    by_cores = _number_in("SLURM_MEM_PER_CPU") * _number_in("SLURM_CPUS_ON_NODE")
    for megabytes in (per_node, by_cores):
        if megabytes:  # `--mem=0` asks for the whole node.
            yield megabytes << 20


def _number_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require(size: int, what: str, remedy: str) -> None:
    """Refuse to load rows unless twice their size is free: they are copied once for the actors.

    Args:
        size: The rows' bytes.
        what: What they are, as the subject of the error's sentence.
        remedy: A sentence that says what the user can do.
    """
    if size <= ALWAYS_FITS_BYTES:
        return
    free = available()
    if 2 * size > free:
        raise InputError(
            f"{what} would need {2 * size / 1e9:,.1f} GB of memory,"
            f" and {free / 1e9:,.1f} is free. {remedy}"
        )
