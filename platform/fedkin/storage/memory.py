"""Refuses what would not fit in memory, before it is allocated."""

import resource
from pathlib import Path

import psutil

from fedkin.core.errors import InputError

CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
ALWAYS_FITS_BYTES = 1 << 24


def available() -> int:
    """Return the bytes that the machine, the container and this process's own limit still allow."""
    used = psutil.Process().memory_info()
    allowances = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        limit = path.read_text().strip() if path.is_file() else ""
        if limit.isdigit():
            allowances.append(int(limit) - used.rss)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        allowances.append(address_space - used.vms)
    return min(allowances)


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
