"""What the embedded Ray may use of this machine: what has been granted, and a folder."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fedkin.storage import memory

STORE_SHARE = 0.3
"""The share of memory that Ray gives its object store."""
SMALLEST_STORE_BYTES = 80 << 20
LONGEST_FOLDER = 36
"""A socket's path has at most 103 bytes, and Ray adds up to 67 to its folder's."""
FOLDER_PREFIX = "fedkin-ray-"
ABANDONED_SECONDS = 86_400


def granted_cores() -> int:
    """Return the cores that this process may use, which a batch system or `taskset` may limit."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if os.environ.get("SLURM_CPUS_ON_NODE", "").isdigit():
        limits.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    return min(limits)


def ray_options() -> dict[str, Any]:
    """Return the options of `ray.init` for each limit that Ray would not find by itself."""
    options: dict[str, Any] = {}
    if granted_cores() < (os.cpu_count() or 1):
        options["num_cpus"] = granted_cores()
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        options["num_gpus"] = 0  # Slurm sets that variable whenever it grants a GPU.
    if memory.granted() < psutil.virtual_memory().total:
        store_bytes = int(STORE_SHARE * memory.available())
        options["object_store_memory"] = max(SMALLEST_STORE_BYTES, store_bytes)
    return options


@contextmanager
def ray_folder() -> Iterator[str]:
    """Give a folder for Ray's sockets and logs, which only this user can read, and remove it after.

    It is under TMPDIR if that is short enough for a socket's path. With RAY_TMPDIR the user has
    chosen the place, and the folder is kept for its logs.
    """
    chosen = os.environ.get("RAY_TMPDIR")
    parent = Path(chosen or tempfile.gettempdir())
    name_length = len(f"/{FOLDER_PREFIX}12345678/r/ray")
    if os.name == "posix" and len(os.fsencode(parent)) + name_length > LONGEST_FOLDER:
        chosen = None
        parent = Path("/tmp")
    if not chosen:
        _remove_abandoned(parent)
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent)
    Path(folder, "driver").write_text(f"{socket.gethostname()} {os.getpid()}")
    try:
        yield os.path.join(folder, "r")  # Ray lets everyone into the folder that it is given.
    finally:
        if not chosen:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove this user's folders that killed commands have left, once they are a day old."""
    for marker in parent.glob(f"{FOLDER_PREFIX}*/driver"):
        with suppress(OSError, ValueError):
            is_old = marker.stat().st_mtime < time.time() - ABANDONED_SECONDS
            host, process = marker.read_text().split()
            if is_old and host == socket.gethostname() and not psutil.pid_exists(int(process)):
                shutil.rmtree(marker.parent, ignore_errors=True)
