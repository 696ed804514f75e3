"""Forks the embedded Ray's workers from one process that has imported torch and Ray, so that no actor imports them.

Ray starts this file in place of each worker. That stand-in hands its arguments, environment and streams to the nursery,
and lives as long as the worker. Only the standard library is imported at the top, since a stand-in must be quick.
"""

import json
import os
import socket
import sys

SERVE = "--serve"
_started: list["Nursery"] = []


class Nursery:
    """The driver's handle. The process ends when this is closed or the driver dies, and its workers end with it."""

    def __init__(self) -> None:
        import subprocess
        import tempfile

        self._folder = tempfile.TemporaryDirectory(prefix="fedkin-", dir="/tmp")  # a socket's path must be short
        self._address = os.path.join(self._folder.name, "nursery")
        self._home = os.path.expanduser("~")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen(1024)
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, SERVE, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env={"OMP_NUM_THREADS": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **os.environ},
                start_new_session=True,
            )

    def stand_in(self) -> list[str]:
        """What goes before a worker's script and arguments."""
        return [sys.executable, "-I", "-S", __file__, self._address, self._home]

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()


def warm() -> None:
    """Start one ahead of need, so that it imports while the driver does."""
    if sys.platform == "linux" and not _started:
        _started.append(Nursery())


def take() -> Nursery:
    warm()
    return _started.pop()


def dismiss() -> None:
    while _started:
        _started.pop().close()


def _serve(listener: socket.socket) -> None:
    import contextlib
    import gc
    import select
    import signal

    gc.disable()
    import fedkin_actors.actors  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                _work(connection)
    with contextlib.suppress(OSError):  # the driver was killed
        os.unlink(address := listener.getsockname())
        os.rmdir(os.path.dirname(address))
    os._exit(0)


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
    sys.exit()


def _stand_in(address: str, home: str, *command: str) -> None:
    arguments = [word for word in command if not word.startswith(("--language", "--serialized-runtime-env-context="))]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, os.getcwd(), {**os.environ, "HOME": home}]).encode() + b"\n")
        connection.recv(1)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[2]))) if sys.argv[1] == SERVE else _stand_in(*sys.argv[1:])
