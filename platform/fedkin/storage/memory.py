"""Refuses what would not fit in memory, before it is allocated."""

import resource
from pathlib import Path

import psutil

from fedkin.core.errors import InputError

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def available() -> int:
    """Bytes that this process may still take: by the machine, by its container and by its own limit."""
    used, room = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.is_file()]
    room += [int(limit) - used.rss for limit in limits if limit.isdigit()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room.append(limit - used.vms)
    return min(room)


def require(size: int, what: str, remedy: str) -> None:
    """Rows are copied once on their way to the actors, so twice `size` must be free."""
    if size > 1 << 24 and 2 * size > (free := available()):
        raise InputError(
            f"{what} would need {2 * size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} is free. {remedy}"
        )
