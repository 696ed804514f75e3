"""Forks the embedded Ray's workers from one process that has torch and Ray imported, so that no actor imports them.

Ray starts this file in place of each worker. That stand-in hands its arguments, environment and streams to the nursery,
and lives as long as the worker. Only the standard library is imported at the top, since a stand-in must be quick.
"""

import json
import os
import socket
import sys

SERVE = "--serve"
_started: list["ForkServer"] = []


class ForkServer:
    """The driver's handle. The process ends when this is closed or the driver dies, and its workers end with it."""

    def __init__(self, fork: bool = False) -> None:
        """Only a driver that has just imported, and has run nothing yet, can `fork` it safely."""
        import tempfile

        self._folder = tempfile.TemporaryDirectory(
            prefix="fedkin-", dir="/tmp"
        )  # a socket's path must be short
        self._address, self._home = (
            os.path.join(self._folder.name, "nursery"),
            os.path.expanduser("~"),
        )
        theirs, self._alive = os.pipe()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(1024)
            if not fork:
                streams = [
                    (os.POSIX_SPAWN_DUP2, theirs, 0),
                    (os.POSIX_SPAWN_DUP2, listener.fileno(), 1),
                ]
                command = [sys.executable, "-P", __file__, SERVE]
                self._pid = os.posix_spawn(
                    sys.executable, command, os.environ, file_actions=streams
                )
            elif pid := os.fork():
                self._pid = pid
            else:
                os.dup2(theirs, 0)
                os.dup2(listener.fileno(), 1)
                os.closerange(3, 1024)
                _serve()
        os.close(theirs)

    def stand_in(self) -> list[str]:
        """What goes before a Python script of Ray's and its arguments."""
        return [sys.executable, "-I", "-S", __file__, self._address, self._home]

    def close(self) -> None:
        os.close(self._alive)
        os.kill(self._pid, 9)
        os.waitpid(self._pid, 0)
        self._folder.cleanup()


def warm() -> None:
    """For a command line's first lines: the driver imports for both, and forks."""
    if sys.platform == "linux" and not _started:
        import fedkin_actors.actors  # noqa: F401

        _started.append(ForkServer(fork=True))


def take() -> ForkServer:
    return _started.pop() if _started else ForkServer()


def dismiss() -> None:
    while _started:
        _started.pop().close()


def _serve() -> None:
    """Stream 0 closes with the driver, and stream 1 is the listening socket. It never returns."""
    import gc
    import select
    import signal
    import traceback

    try:
        os.setsid()
        gc.disable()
        import threadpoolctl
        from ray._private import log_monitor, ray_constants  # noqa: F401

        import fedkin_actors.actors  # noqa: F401

        ray_constants.ENABLE_RAY_CLUSTER = False
        threadpoolctl.threadpool_limits(1)
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        listener = socket.socket(fileno=os.dup(1))
        os.dup2(2, 1)
        while 0 not in select.select([0, listener.fileno()], [], [])[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    listener.close()
                    _work(connection)
                    os._exit(0)
        os.unlink(address := listener.getsockname())  # the driver was killed
        os.rmdir(os.path.dirname(address))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _work(connection: socket.socket) -> None:
    import runpy
    import signal

    from ray._private.utils import set_kill_on_parent_death_linux
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    os.setsid()
    set_kill_on_parent_death_linux()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, target)
        os.close(stream)
    with connection.makefile() as lines:
        sys.argv, folder, environment = json.loads(lines.readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _stand_in(address: str, home: str, *command: str) -> None:
    arguments = [
        word
        for word in command
        if not word.startswith(("--language", "--serialized-runtime-env-context="))
    ]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(
            json.dumps([arguments, os.getcwd(), {**os.environ, "HOME": home}]).encode() + b"\n"
        )
        connection.recv(1)


if __name__ == "__main__":
    _serve() if sys.argv[1] == SERVE else _stand_in(*sys.argv[1:])
