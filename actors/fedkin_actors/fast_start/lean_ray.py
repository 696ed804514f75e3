"""Starts only the parts of Ray that a run on one machine uses: its store, its scheduler and its log monitor.

The dashboard, the autoscaler and the two agents are Python processes that would each import for seconds. Ray has no
option to leave them out, so its start is changed through names that are not public. Hence the pin on its version.
"""

import importlib
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fedkin_actors.fast_start.fork_server import ForkServer

IDLE = """sh -c 'trap "" INT TERM; exec cat'"""  # the raylet needs a process for each agent, and closes its input
PORTS = ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT")


def _lean(command: list[str], nursery: ForkServer) -> list[str]:
    """The raylet's, which then finds that its agents have no ports."""
    core: Any = importlib.import_module("ray._raylet")

    flags = dict(word.partition("=")[::2] for word in command)
    for port in PORTS:
        core.persist_port(
            flags["--session_dir"], flags["--node_id"], getattr(core, f"{port}_PORT_NAME"), -1
        )
    new = dict.fromkeys(("--dashboard_agent_command", "--runtime_env_agent_command"), IDLE)
    arguments = flags["--python_worker_command"].partition("setup_worker.py")[2].lstrip('"')
    new["--python_worker_command"] = subprocess.list2cmdline(nursery.stand_in()) + arguments
    return [
        f"{flag}={new[flag]}" if (flag := word.partition("=")[0]) in new else word
        for word in command
    ]


@contextmanager
def starting(nursery: ForkServer) -> Iterator[None]:
    """Around `ray.init`."""
    from ray._private import node, ray_constants, services, utils

    start = services.start_ray_process

    def start_process(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_LOG_MONITOR:
            command = [*nursery.stand_in(), *command[command.index("-u") + 1 :]]
        return start(
            _lean(command, nursery) if kind == ray_constants.PROCESS_TYPE_RAYLET else command,
            kind,
            **options,
        )

    changes: list[tuple[Any, str, Any]] = [
        (services, "start_ray_process", start_process),
        (utils, "get_dashboard_dependency_error", ImportError),  # it finds that out by importing
    ]
    changes += [
        (node.Node, name, lambda *_, **__: None) for name in ("start_monitor", "start_api_server")
    ]
    with ExitStack() as stack:
        for owner, name, new in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, new)
        yield


def end_quickly() -> None:
    """Its processes hold nothing that lasts, so `ray.shutdown` need not give each a second to tidy up."""
    from ray._private import worker

    end = (own := worker._global_node).kill_all_processes  # noqa: SLF001
    own.kill_all_processes = lambda **options: end(**options | {"allow_graceful": False})
