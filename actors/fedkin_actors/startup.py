"""Starts Ray on this machine, quietly and on loopback, or connects to one that is running."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from fedkin.core.errors import InputError
from fedkin_actors.fast_start import fork_server, lean_ray

BOOTSTRAP = "ray_bootstrap_config.yaml"
# With no dashboard to show them, metrics and task events would only take cores from training.
LITTLE_HOUSEKEEPING = {
    "worker_niceness": 0,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


@contextmanager
def environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def require_listener(address: str, default_port: int) -> None:
    """Ray itself would retry for minutes."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or default_port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"No Ray answers at {address}: {error}.") from error


def address_of(given: str | None) -> str | None:
    address = given or os.environ.get("RAY_ADDRESS") or None
    if address and "://" in address:
        raise InputError(
            f"cluster.address must be a head's host:port, or auto. For {address}, use `fedkin submit`."
        )
    return None if address == "local" else address


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A Ray that the caller has already connected to is used as it is, and left running."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(
            environment(RAY_USAGE_STATS_ENABLED="0", RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0")
        )
        forks = (
            stack.enter_context(closing(fork_server.take()))
            if sys.platform == "linux" and not address
            else None
        )
        if not address:
            token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
            quiet = {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": token,
            }
            stack.enter_context(environment(**quiet, RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"))
        elif address != "auto":
            require_listener(address, 6379)
        import ray
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        # If Ray was imported or used before, it has read the environment already.
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(ray.shutdown)
        main, handler = (
            threading.current_thread() is threading.main_thread(),
            signal.getsignal(signal.SIGTERM),
        )
        try:
            _join(address) if address else _start(stack, forks)
        finally:
            if main:  # Ray installs one of its own
                signal.signal(signal.SIGTERM, handler)
        yield


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot connect to Ray at {address}: {error}") from error


def _start(stack: ExitStack, forks: fork_server.ForkServer | None) -> None:
    import ray
    from ray._private import ray_constants

    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # A head that finds no launcher file in its home asks three clouds' metadata addresses who it is.
    home, scratch = (
        str(Path.home()),
        Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkin-"))),
    )
    (scratch / BOOTSTRAP).write_text("{}")
    user_base = os.environ.get("PYTHONUSERBASE", str(Path(home) / ".local"))
    with (
        environment(HOME=str(scratch), PYTHONUSERBASE=user_base),
        lean_ray.starting(forks) if forks else nullcontext(),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env=None if forks else {"env_vars": {"HOME": home}},
            _system_config=dict(LITTLE_HOUSEKEEPING),
        )
    if forks:
        lean_ray.end_quickly()
