"""The only module that uses names of Ray that are not public.

Each name is looked up when it is needed, so this module can be imported with any release of Ray.
The functions under "For any Ray" do without a name that is gone. Those under "For the fast start"
may be called only if `why_no_fast_start` finds no reason against it.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from fedkin_actors import ray_environment

TESTED_RAY = "2.61"
"""The release that the fast start is written for. constraints.txt holds the tests to it."""

ALLOWS_OTHER_NODES = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"
READ_CONFIG = "ray._raylet:Config.initialize"
TOKEN_LOADER = "ray._raylet:AuthenticationTokenLoader.instance"
CLUSTER_STATUS = "ray.autoscaler.v2.sdk:get_cluster_status"

START_PROCESS = "ray._private.services:start_ray_process"
RAYLET_PROCESS = "ray._private.ray_constants:PROCESS_TYPE_RAYLET"
LOG_MONITOR_PROCESS = "ray._private.ray_constants:PROCESS_TYPE_LOG_MONITOR"
LOG_MONITOR_MODULE = "ray._private.log_monitor"
START_AUTOSCALER = "ray._private.node:Node.start_monitor"
START_DASHBOARD = "ray._private.node:Node.start_api_server"
WHY_NO_DASHBOARD = "ray._private.utils:get_dashboard_dependency_error"
RECORD_PORT = "ray._raylet:persist_port"
AGENT_PORTS = (
    "ray._raylet:METRICS_AGENT_PORT_NAME",
    "ray._raylet:METRICS_EXPORT_PORT_NAME",
    "ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "ray._raylet:RUNTIME_ENV_AGENT_PORT_NAME",
)
DIE_WITH_PARENT = "ray._private.utils:set_kill_on_parent_death_linux"
RUNNING_NODE = "ray._private.worker:_global_node"
END_PROCESSES = "ray._private.node:Node.kill_all_processes"

FAST_START_NEEDS = (
    ALLOWS_OTHER_NODES,
    READ_CONFIG,
    TOKEN_LOADER,
    START_PROCESS,
    RAYLET_PROCESS,
    LOG_MONITOR_PROCESS,
    START_AUTOSCALER,
    START_DASHBOARD,
    WHY_NO_DASHBOARD,
    RECORD_PORT,
    *AGENT_PORTS,
    DIE_WITH_PARENT,
    RUNNING_NODE,
    END_PROCESSES,
    LOG_MONITOR_MODULE,
)

Command = list[str]


def _exists(name: str) -> bool:
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _assign(name: str, value: Any) -> None:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    setattr(resolve_name(f"{module}:{owner}"), attribute, value)


# For any Ray


def why_no_fast_start() -> str | None:
    """Return what rules out the fast start with the installed Ray, or None if nothing does.

    The tested release is imported to look for its names. Any other is not imported.
    """
    installed = version("ray")
    if not installed.startswith(f"{TESTED_RAY}."):
        return f"fedkin's fast start is tested on Ray {TESTED_RAY}, and this is Ray {installed}"
    ray_environment.import_ray_on_loopback()
    for name in FAST_START_NEEDS:
        if not _exists(name):
            return f"this Ray has no {name.replace(':', '.')}, which fedkin's fast start needs"
    return None


def reread_network_setting() -> bool:
    """Have an imported Ray read again whether to stay on loopback. Return whether it could."""
    if not _exists(ALLOWS_OTHER_NODES):
        return False
    default = "0" if sys.platform in ("darwin", "win32") else "1"
    setting = os.environ.get(ray_environment.ALLOW_OTHER_NODES, default)
    _assign(ALLOWS_OTHER_NODES, setting.lower() in ("1", "true"))
    return True


def reread_config_and_token() -> bool:
    """Have an imported Ray read its `RAY_*` variables again. Return whether it could."""
    try:
        resolve_name(READ_CONFIG)("")
        resolve_name(TOKEN_LOADER)().reset_cache()
    except (ImportError, AttributeError, TypeError):
        return False
    return True


def is_launching_nodes(gcs_address: str) -> bool:
    """Return whether the cluster's autoscaler is known to be starting nodes."""
    try:
        status = resolve_name(CLUSTER_STATUS)(gcs_address, timeout=5)
        return bool(status.pending_launches or status.pending_nodes)
    except Exception:  # A cluster without an autoscaler may have no status to give.
        return False


# For the fast start


def import_log_monitor() -> None:
    """Import the log monitor's code, so that a forked process has it already."""
    resolve_name(LOG_MONITOR_MODULE)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    resolve_name(DIE_WITH_PARENT)()


def record_that_agents_have_no_ports(session_folder: str, node_id: str) -> None:
    """Write what the raylet would otherwise wait for its agents to write."""
    for port in AGENT_PORTS:
        resolve_name(RECORD_PORT)(session_folder, node_id, resolve_name(port), -1)


@contextmanager
def altered_start(
    alter_raylet: Callable[[Command], Command], alter_log_monitor: Callable[[Command], Command]
) -> Iterator[None]:
    """Make a `ray.init` inside this context start neither the dashboard nor the autoscaler.

    Args:
        alter_raylet: Turns Ray's command line for the raylet into the one to run.
        alter_log_monitor: Does the same for the log monitor.
    """
    start_process = resolve_name(START_PROCESS)
    alterations = {
        resolve_name(RAYLET_PROCESS): alter_raylet,
        resolve_name(LOG_MONITOR_PROCESS): alter_log_monitor,
    }

    def start_altered_process(command: Command, kind: str, **options: Any) -> Any:
        if kind in alterations:
            command = alterations[kind](command)
        return start_process(command, kind, **options)

    def do_nothing(*_: Any, **__: Any) -> None:
        pass

    replacements = {
        START_PROCESS: start_altered_process,
        START_AUTOSCALER: do_nothing,
        START_DASHBOARD: do_nothing,
        WHY_NO_DASHBOARD: ImportError,  # Ray would find the answer by importing the dashboard.
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.callback(_assign, name, resolve_name(name))
            _assign(name, replacement)
        yield


def skip_graceful_shutdown() -> None:
    """Make `ray.shutdown` kill the running Ray's processes at once.

    They hold nothing that lasts, so they need not each be given a second to tidy up.
    """
    node = resolve_name(RUNNING_NODE)
    end_processes = resolve_name(END_PROCESSES)

    def end_at_once(**options: Any) -> None:
        end_processes(node, **options | {"allow_graceful": False})

    node.kill_all_processes = end_at_once
