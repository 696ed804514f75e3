"""Runs one node of Ray inside a Slurm job, within what the job was granted on that node.

A node takes free ports and a temporary folder of its own, so several jobs can share a machine.
`python -m` this module, with the head's address and a number of cores, is a worker. It lasts until
its input is closed.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fedkin.core.errors import RunError
from fedkin.storage import memory
from fedkin_actors.startup import LAUNCHER_FILE
from fedkin_actors.this_machine import SMALLEST_STORE_BYTES, STORE_SHARE, ray_folder

READY = "fedkin: this node has joined"
"""The line that a worker prints for the job's first node."""
START_SECONDS = 600.0
"""Importing Ray from a network file system can take minutes."""


@contextmanager
def head(ip: str, cores: int) -> Iterator[str]:
    """Run Ray's head on this machine's address `ip`, and give its host:port once it is up."""
    with ray_folder() as folder:
        home = Path(folder).parent
        # A head whose home lacks this file asks three clouds' metadata addresses who it is.
        (home / LAUNCHER_FILE).write_text("{}")
        user_packages = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        variables = {"HOME": str(home), "PYTHONUSERBASE": user_packages}
        port, client_port = _free_ports(2)
        options = [
            "--head",
            f"--node-ip-address={ip}",
            f"--port={port}",
            f"--ray-client-server-port={client_port}",
            "--include-dashboard=false",
        ]
        with _node(folder, cores, options, variables) as address:
            yield address


def worker(address: str, cores: int) -> None:
    """Be a worker of the head at `address`, until this process's input is closed."""
    with ray_folder() as folder, _node(folder, cores, [f"--address={address}"], {}):
        print(READY, flush=True)
        sys.stdin.read()


def exit_once(number: int, _: Any) -> None:
    """Handle a signal by unwinding the process. A second one does not cut its clean-up short."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _free_ports(count: int) -> list[int]:
    """Return different ports on which nothing listens now."""
    listeners = [socket.create_server(("", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def _granted_resources(cores: int) -> list[str]:
    """Return the options that keep Ray from counting all that the machine has."""
    gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0")
    store_bytes = min(STORE_SHARE * memory.granted(), 0.9 * shutil.disk_usage("/dev/shm").free)
    return [
        f"--num-cpus={cores}",
        f"--num-gpus={gpus}",
        f"--object-store-memory={max(int(store_bytes), SMALLEST_STORE_BYTES)}",
    ]


@contextmanager
def _node(folder: str, cores: int, options: list[str], variables: dict[str, str]) -> Iterator[str]:
    """Run `ray start` as a child of this process, and give the head's address once it is up."""
    any_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    start = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
    own = [*_granted_resources(cores), f"--temp-dir={folder}"]
    log = Path(folder).with_name("start.log")
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*start, *options, *any_ports, *own],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        yield _await_address(process, Path(folder, "ray_current_cluster"), log)
    finally:
        _kill_with_descendants(process)


def _await_address(process: subprocess.Popen[bytes], path: Path, log: Path) -> str:
    """Return the head's address, which `ray start` writes into a file as its last step."""
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if path.exists() and path.stat().st_size:
            return path.read_text().strip()
        time.sleep(0.1)
    printed = log.read_text(errors="replace")
    raise RunError(f"Ray did not start on {socket.gethostname()}. It printed:\n{printed}")


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """End this node's processes and no others. `ray stop` would end every Ray on the machine."""
    descendants = psutil.Process(process.pid).children(True) if process.returncode is None else []
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, exit_once)
    try:
        worker(sys.argv[1], int(sys.argv[2]))
    except RunError as error:
        sys.exit(f"Error: {error}")
