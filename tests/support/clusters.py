"""Real Ray nodes on loopback, each a child of the tests."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
HEAD_ID = "f" * 51 + "00000"
STORE_BYTES = 300_000_000
WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
address, cpus, store, folder = sys.argv[1:]
size = {"num_cpus": int(cpus), "num_gpus": 0, "object_store_memory": int(store)}
node = Node(RayParams(gcs_address=address, temp_dir=folder, dashboard_agent_listen_port=0, **size), head=False)
print("Ray runtime started", flush=True)
signal.pause()
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def named(root, title):
    """The live descendants of a process whose command line starts with `title`."""
    found = []
    for process in psutil.Process(root.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, IndexError):
            if Path(process.cmdline()[0]).name.startswith(title) and is_alive(process):
                found.append(process)
    return found


def kill_tree(root):
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(root.pid), *psutil.Process(root.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, since Ray puts sockets in it
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # keeps the head from probing for a cloud
        self.port, self.dashboard_port, self.nodes = free_port(), free_port(), []
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        self.env = os.environ | {
            "HOME": str(self.folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # else the other test process starves the actors
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            kill_tree(node)
            node.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, command, env=None):
        folder = self.folder / f"node{len(self.nodes)}"
        folder.mkdir()
        with (folder / "log").open("w") as log:
            node = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=self.env | (env or {}), stdout=log, stderr=log
            )
        self.nodes.append(node)
        wait_for(lambda: "Ray runtime started" in (folder / "log").read_text() or node.poll() is not None, "a Ray node")
        assert node.poll() is None, (folder / "log").read_text()
        return node

    def start_head(self, cpus, dashboard=False, more=(), env=None):
        own = [
            "--head",
            "--port",
            self.port,
            "--temp-dir",
            self.folder / "tmp",
            "--ray-client-server-port",
            free_port(),
        ]
        shown = [f"--include-dashboard={dashboard}", *(["--dashboard-port", self.dashboard_port] if dashboard else [])]
        ports = ["--dashboard-agent-listen-port", free_port(), "--min-worker-port", 0, "--max-worker-port", 0]
        size = ["--num-cpus", cpus, "--num-gpus", 0, "--object-store-memory", STORE_BYTES]
        return self._start([BIN / "ray", "start", "--block", *own, *shown, *ports, *size, *more], env)

    def start_worker(self, cpus):
        """`ray start --address` would refuse to stay on loopback."""
        return self._start([sys.executable, "-c", WORKER, self.address, cpus, STORE_BYTES, self.folder / "tmp"])

    def start_autoscaling(self, resources, most):
        """Ray's own autoscaler, with a provider that starts its nodes on this machine. Returns the cluster file."""
        flags = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
        commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
        provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        worker = {"resources": resources | {"object_store_memory": STORE_BYTES}, "node_config": {}, "max_workers": most}
        head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
        config = {"cluster_name": "test", "max_workers": most, "idle_timeout_minutes": 0.1, "cluster_synced_files": []}
        config |= {
            "head_node_type": "ray.head.default",
            "available_node_types": {"ray.head.default": head, "worker": worker},
        }
        config["provider"] = {
            "type": "external",
            "module": provider,
            "gcs_address": self.address,
            "head_node_id": HEAD_ID,
        }
        config["provider"] |= dict.fromkeys(flags, True)
        config |= {name: {} for name in ("auth", "docker", "file_mounts")} | {
            f"{name}_commands": [] for name in commands
        }
        file = self.folder / "cluster.json"
        file.write_text(json.dumps(config))
        env = dict.fromkeys(["RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
        env |= dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], HEAD_ID)
        self.start_head(0, more=["--autoscaling-config", file], env=env)
        return file
