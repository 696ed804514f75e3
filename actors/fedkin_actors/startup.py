"""Starts Ray on this machine, quietly and on loopback, or connects to one that is running.

The Ray that fedkin starts for itself is called the embedded Ray.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from fedkin.core.errors import InputError
from fedkin.user_code.variables import environment
from fedkin_actors import node_code, ray_environment, this_machine
from fedkin_actors.fast_start import fork_server, lean_ray, ray_internals

LAUNCHER_FILE = "ray_bootstrap_config.yaml"
"""The copy of the cluster file that Ray's launcher leaves in the head's home folder."""
DEFAULT_PORT = 6379
IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets this variable for a submitted job, whose runtime environment is already settled."""
Origin = Literal["embedded", "joined", "callers"]
"""Whether fedkin has started a Ray, has joined one, or has found the caller connected to one."""


def require_listener(address: str, default_port: int) -> None:
    """Raise `InputError` unless something listens at `address`. Ray would retry for minutes."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or default_port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(f"No Ray answers at {address}: {error}.") from error


def address_of(setting: str | None) -> str | None:
    """Return the address of the Ray to join, or None for the embedded Ray.

    Args:
        setting: The value of `cluster.address`. Without one, RAY_ADDRESS is taken.

    Raises:
        InputError: If the address is a URL.
    """
    address = setting or os.environ.get("RAY_ADDRESS") or None
    if address and "://" in address:
        raise InputError(
            "cluster.address must be a head's host:port, or auto."
            f" For {address}, use `fedkin submit`."
        )
    return None if address == "local" else address


class _SharedConnection:
    """This process's one connection to Ray, which ends when the last of its users leaves."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None
        self._stack = ExitStack()
        # Ray's processes die with the thread that started them, and this one lasts.
        self._lasting_thread = ThreadPoolExecutor(1, "fedkin-ray")

    def enter(self, address: str | None) -> Origin:
        with self._lock:
            if not self._users and "ray" in sys.modules and sys.modules["ray"].is_initialized():
                return "callers"
            if not self._users:
                self._address = address
                if threading.current_thread() is threading.main_thread():
                    self._connect()
                else:
                    self._lasting_thread.submit(self._connect).result()
            elif address != self._address:
                raise InputError(
                    f"Another thread's run uses {self._address or 'a Ray on this machine'}, and a"
                    " process can be connected to only one Ray."
                )
            self._users += 1
            return "joined" if address else "embedded"

    def _connect(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(environment(**ray_environment.FOR_EVERY_RAY))
            if self._address:
                _join(stack, self._address)
            else:
                _start_embedded(stack)
            self._stack = stack.pop_all()

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_connection = _SharedConnection()


@contextmanager
def connected(address: str | None) -> Iterator[Origin]:
    """Be connected to Ray inside this context, and say whose Ray it is.

    A Ray that the caller has already connected to is used as it is, and left running. Several
    threads share one connection.

    Args:
        address: A head's host:port, or `auto`. None starts the embedded Ray.

    Raises:
        InputError: If the Ray at `address` cannot be reached.
    """
    origin = _connection.enter(address)
    try:
        yield origin
    finally:
        if origin != "callers":
            _connection.leave()


def _join(stack: ExitStack, address: str) -> None:
    """Connect to a running Ray, until `stack` closes."""
    if address != "auto":
        require_listener(address, DEFAULT_PORT)
    import ray

    _reread_environment()
    stack.callback(ray.shutdown)
    runtime_env = None if IN_A_JOB in os.environ else node_code.runtime_env()
    try:
        with _sigterm_handler_restored(), environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot connect to Ray at {address}: {error}") from error


def _start_embedded(stack: ExitStack) -> None:
    """Start the embedded Ray, which runs until `stack` closes."""
    # Once the variables below are gone, the caller may want to join a cluster.
    stack.callback(ray_internals.reread_network_setting)
    stack.enter_context(environment(**ray_environment.FOR_EMBEDDED_RAY))
    stack.enter_context(environment(**ray_environment.loopback_variables()))
    server = stack.enter_context(closing(fork_server.take())) if _can_start_fast() else None
    _keep_to_loopback()
    import ray

    real_home = str(Path.home())
    scratch_home = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkin-"))
    options = this_machine.ray_options() | {
        "include_dashboard": False,
        "logging_level": logging.ERROR,
    }
    stack.enter_context(environment(RAY_TMPDIR=stack.enter_context(this_machine.ray_folder())))
    stack.callback(ray.shutdown)
    with _without_cloud_probes(Path(scratch_home)), _sigterm_handler_restored():
        if server:
            with lean_ray.starting(server):  # The fork server gives workers the real home back.
                ray.init("local", **options)
        else:
            ray.init("local", runtime_env={"env_vars": {"HOME": real_home}}, **options)


def _can_start_fast() -> bool:
    """Return whether the fast start can serve. If the installed Ray rules it out, say so."""
    if sys.platform != "linux":
        return False
    reason = ray_internals.why_no_fast_start()
    if reason:
        _note(f"Ray starts in the plain way, which takes some seconds longer: {reason}.")
    return reason is None


def _keep_to_loopback() -> None:
    """See that Ray has read the loopback variables, and warn if it cannot be made to."""
    read_at_import = ray_environment.import_ray_on_loopback()
    read_again = _reread_environment()
    if not read_at_import and not read_again:
        _note(
            "Ray was imported before fedkin could set it up, so it may listen beyond this machine."
            f" Set {ray_environment.ALLOW_OTHER_NODES}=0 and RAY_AUTH_MODE=token before importing"
            " it."
        )


def _reread_environment() -> bool:
    """Have a Ray that was imported or used before read the environment again, if it can."""
    has_network_setting = ray_internals.reread_network_setting()
    has_config_and_token = ray_internals.reread_config_and_token()
    return has_network_setting and has_config_and_token


@contextmanager
def _without_cloud_probes(scratch_home: Path) -> Iterator[None]:
    """Give the processes that start inside this context a home with an empty launcher file.

    A head that finds no such file asks three clouds' metadata addresses who it is.
    """
    (scratch_home / LAUNCHER_FILE).write_text("{}")
    user_packages = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
    with environment(HOME=str(scratch_home), PYTHONUSERBASE=user_packages):
        yield


@contextmanager
def _sigterm_handler_restored() -> Iterator[None]:
    """Put the handler of SIGTERM back afterwards, since `ray.init` installs one of its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)
