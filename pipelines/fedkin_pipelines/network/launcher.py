"""The server and a site as processes. Each runs FLARE as its child, which ends when it does."""

import ctypes
import logging.handlers
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from fedkin.core.errors import InputError, RunError
from fedkin_pipelines.network import kits, workspace
from fedkin_pipelines.network.kits import KEYS, LOG, Kit

Say = Callable[[str], None]
SET_PARENT_DEATH_SIGNAL, RESTART_SECONDS, LOG_BYTES = 1, 3, 20 << 20
NEWS = {
    "Server started": "Listening for sites at {}.",
    "Successfully registered client": "Connected to {}.",
    "CERTIFICATE_VERIFY_FAILED": "{} has a certificate from another `fedkin sites init`, and is refused.",
}


@contextmanager
def _started(kit: Kit, home: Path) -> Iterator[subprocess.Popen[str]]:
    prctl = ctypes.CDLL(None).prctl
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    child = subprocess.Popen(
        ["bash", str(home / KEYS / "sub_start.sh"), "--once"],
        cwd=home,
        env=os.environ
        | {
            "PATH": path,
            "TMPDIR": str(home),
            "NVFL_WORKSPACE": "",
            "FEDKIN_DOOR": str(home / "door"),
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
        preexec_fn=lambda: prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
    )
    try:
        yield child
    finally:
        with suppress(psutil.Error):
            for process in (
                psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ()
            ):
                with suppress(psutil.Error):
                    process.kill()
        child.kill()
        child.wait()


def _follow(kit: Kit, child: subprocess.Popen[str], say: Say) -> None:
    """Its output goes into the party's log, and the little that matters is said."""
    log = logging.handlers.RotatingFileHandler(
        kit.folder / LOG, maxBytes=LOG_BYTES, backupCount=1, encoding="utf-8"
    )
    last = None
    for line in child.stdout or ():
        log.emit(logging.makeLogRecord({"msg": line.rstrip()}))
        if (news := next((words for mark, words in NEWS.items() if mark in line), last)) != last:
            say(str(last := news).format(kit.server))
    log.close()


def _run(kit: Kit, home: Path, say: Say, meanwhile: Callable[[], None] | None = None) -> None:
    """Until FLARE ends."""
    with _started(kit, home) as child:
        threading.Thread(target=_follow, args=(kit, child, say), daemon=True).start()
        while child.poll() is None:
            meanwhile() if meanwhile else child.wait()


def _require_linux() -> None:
    kits.require_flare()
    if sys.platform != "linux":
        raise InputError("The server and the sites run on Linux only.")


def serve(kit: Kit, say: Say) -> None:
    _require_linux()
    with workspace.held(kit) as home:
        try:
            socket.create_server(("", port := int(kit.server.rpartition(":")[2]))).close()
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}."
            ) from error
        _run(kit, home, say)
    raise RunError(f"FLARE's server has ended. {kit.folder / LOG} says why.")


def join(kit: Kit, answer: Callable[[bytes], bytes], most_bytes: int, say: Say) -> None:
    """Orders come through a socket in the private scratch folder, and are answered one at a time."""
    _require_linux()
    with (
        workspace.held(kit) as home,
        socket.create_server(str(home / "door"), family=socket.AF_UNIX) as door,
    ):

        def take() -> None:
            with suppress(OSError, EOFError), Connection(door.accept()[0].detach()) as relay:
                if relay.poll(RESTART_SECONDS):
                    relay.send_bytes(answer(relay.recv_bytes(most_bytes)))

        door.settimeout(1)
        say(f"{kit.name!r} dials {kit.server}.")
        while True:
            _run(kit, home, say, take)
            say(f"FLARE has ended, and starts again. {kit.folder / LOG} says why.")
            time.sleep(RESTART_SECONDS)
