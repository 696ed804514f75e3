"""Starts only the parts of Ray that a run on one machine uses.

Those are its store, its scheduler and its log monitor. The dashboard, the autoscaler and the two
agents are Python processes that would each import for seconds. Ray has no option to leave them
out, so its start is altered through `ray_internals`.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fedkin_actors.fast_start import ray_internals
from fedkin_actors.fast_start.fork_server import ForkServer
from fedkin_actors.fast_start.ray_internals import Command

IDLE_AGENT = """sh -c 'trap "" INT TERM; exec cat'"""
"""The raylet needs a process for each agent. This one ends when the raylet closes its input."""


def _raylet_command(fork_server: ForkServer, command: Command) -> Command:
    """Return a command line for a raylet whose agents are idle, and whose workers are forked."""
    flags = {}
    for word in command:
        flag, _, value = word.partition("=")
        flags[flag] = value
    ray_internals.record_that_agents_have_no_ports(flags["--session_dir"], flags["--node_id"])

    proxy = subprocess.list2cmdline(fork_server.proxy_command())
    _, _, worker_arguments = flags["--python_worker_command"].partition("setup_worker.py")
    new_values = {
        "--dashboard_agent_command": IDLE_AGENT,
        "--runtime_env_agent_command": IDLE_AGENT,
        "--python_worker_command": proxy + worker_arguments.lstrip('"'),
    }
    altered = []
    for word in command:
        flag, _, _ = word.partition("=")
        altered.append(f"{flag}={new_values[flag]}" if flag in new_values else word)
    return altered


def _log_monitor_command(fork_server: ForkServer, command: Command) -> Command:
    """Return a command line that has the log monitor forked, in place of `python -u SCRIPT`."""
    script_and_arguments = command[command.index("-u") + 1 :]
    return [*fork_server.proxy_command(), *script_and_arguments]


@contextmanager
def starting(fork_server: ForkServer) -> Iterator[None]:
    """Make the `ray.init` inside this context start a lean Ray, with workers from `fork_server`."""
    with ray_internals.altered_start(
        alter_raylet=partial(_raylet_command, fork_server),
        alter_log_monitor=partial(_log_monitor_command, fork_server),
    ):
        yield
    ray_internals.skip_graceful_shutdown()
