"""Forks the embedded Ray's workers from one process that has torch and Ray imported.

No actor then has to import them itself. Ray starts `worker_proxy.py` in place of each worker, and
that script asks the fork server for the real one.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback
from typing import NoReturn

from fedkin_actors.fast_start import ray_internals, worker_proxy

LIFELINE = 0
"""The server's stream that closes when the driver ends."""
LISTENER = 1
"""The server's stream that is its listening socket."""

_started_early: list["ForkServer"] = []


class ForkServer:
    """The driver's handle on a fork server.

    The server ends when this is closed or the driver dies, and its workers end with it.

    Args:
        fork: Whether to fork the server from this process, which spares it the imports. That is
            safe only in a driver that has just imported, and has run nothing yet.
    """

    def __init__(self, fork: bool = False) -> None:
        # A socket's path must be short, which one under TMPDIR may not be.
        self._folder = tempfile.TemporaryDirectory(prefix="fedkin-", dir="/tmp")
        self._address = os.path.join(self._folder.name, "fork-server")
        self._home = os.path.expanduser("~")
        servers_end, self._lifeline = os.pipe()
        start_server = _fork_server if fork else _spawn_server
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(1024)
            self._pid = start_server(servers_end, listener.fileno())
        os.close(servers_end)

    def proxy_command(self) -> list[str]:
        """Return the words that, put before a Python script and its arguments, have it forked."""
        return [sys.executable, "-I", "-S", worker_proxy.__file__, self._address, self._home]

    def close(self) -> None:
        """End the server and its workers."""
        os.close(self._lifeline)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._folder.cleanup()


def start_early() -> None:
    """Import torch and Ray, and fork a server that shares those imports with the driver.

    A command calls this before it has run anything. It does nothing where the fast start cannot
    serve.
    """
    if sys.platform != "linux" or _started_early or ray_internals.why_no_fast_start():
        return
    _import_for_workers()
    _started_early.append(ForkServer(fork=True))


def take() -> ForkServer:
    """Return the server that was started early, or else a new one. The caller closes it."""
    return _started_early.pop() if _started_early else ForkServer()


def close_unused() -> None:
    """End a server that was started early and never taken."""
    while _started_early:
        _started_early.pop().close()


def _import_for_workers() -> None:
    import fedkin_actors.actors  # noqa: F401


def _spawn_server(lifeline: int, listener: int) -> int:
    """Start the server as a new Python, and return its process id."""
    streams = [
        (os.POSIX_SPAWN_DUP2, lifeline, LIFELINE),
        (os.POSIX_SPAWN_DUP2, listener, LISTENER),
    ]
    command = [sys.executable, "-P", "-m", __name__]
    return os.posix_spawn(sys.executable, command, os.environ, file_actions=streams)


def _fork_server(lifeline: int, listener: int) -> int:
    """Start the server as a copy of this process, and return its process id."""
    pid = os.fork()
    if pid:
        return pid
    os.dup2(lifeline, LIFELINE)
    os.dup2(listener, LISTENER)
    os.closerange(3, 1024)
    _serve()


def _serve() -> NoReturn:
    """Be the server: fork a worker for each proxy that connects, until the driver is gone."""
    try:
        os.setsid()
        _prepare_to_fork()
        listener = socket.socket(fileno=os.dup(LISTENER))
        os.dup2(2, LISTENER)  # From now on, whatever is printed goes to stderr.
        while _driver_lives_and_proxy_waits(listener):
            _fork_worker(listener)
        # The driver was killed, and could not remove the socket's folder.
        address = listener.getsockname()
        os.unlink(address)
        os.rmdir(os.path.dirname(address))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _prepare_to_fork() -> None:
    """Import what workers need, and freeze it, so that their collectors do not copy its pages."""
    gc.disable()
    import threadpoolctl

    ray_internals.import_log_monitor()
    _import_for_workers()
    threadpoolctl.threadpool_limits(1)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for a worker that has ended.


def _driver_lives_and_proxy_waits(listener: socket.socket) -> bool:
    """Wait until a proxy connects or the driver ends, and return whether it was the former."""
    readable, _, _ = select.select([LIFELINE, listener.fileno()], [], [])
    return LIFELINE not in readable


def _fork_worker(listener: socket.socket) -> None:
    connection, _ = listener.accept()
    with connection:
        if os.fork() == 0:
            listener.close()
            _become_worker(connection)
            os._exit(0)


def _become_worker(proxy: socket.socket) -> None:
    """Take over a proxy's streams, folder and environment, and run the script that it names."""
    os.setsid()
    ray_internals.die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    _, streams, _, _ = socket.recv_fds(proxy, 1, 3)
    for target, stream in enumerate(streams):
        os.dup2(stream, target)
        os.close(stream)
    with proxy.makefile() as lines:
        sys.argv, folder, variables = json.loads(lines.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    ray_internals.reread_network_setting()
    ray_internals.reread_config_and_token()

    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
