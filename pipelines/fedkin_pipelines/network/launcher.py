"""The processes of `fedkin sites serve` and `fedkin sites join`.

Each runs FLARE as its child, which ends when it does.
"""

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
from fedkin_pipelines.network import certificates, kits, probe, proxy, refusals, workspace
from fedkin_pipelines.network.kits import KEYS, LOG, Kit
from fedkin_pipelines.network.watch import Watch

Say = Callable[[str], None]

PR_SET_PDEATHSIG = 1
"""The option of Linux's `prctl` that has a process signalled when its parent ends."""
RESTART_SECONDS = 3
ORDER_SECONDS = 3
"""How long the relay, once it has connected, may take to start sending an order."""
MAX_LOG_BYTES = 20 << 20
ORDER_SOCKET = "door"
"""The socket in a site's workspace through which `relay.Door` hands orders over."""
NEWS = {
    "Server started": "Listening for sites at {}.",
    "Successfully registered client": "Connected to {}.",
}
"""What the user is told when FLARE logs one of these texts. `{}` is the server's address."""
FAILURE_TO_CONNECT = "failed with exception"
"""What FLARE logs when it has tried in vain to reach the server."""


def serve(kit: Kit, say: Say) -> None:
    """Run the consortium's server until it is interrupted.

    Raises:
        InputError: If its port is taken, its certificate is not valid, or another process runs
            from its kit.
        RunError: If FLARE ends by itself.
    """
    _require_flare_on_linux()
    with workspace.exclusive(kit) as folder:
        _require_free_port(int(kit.server.rpartition(":")[2]))
        refusals.read(kit.folder)
        watch = _start_watch(kit, say)
        with _running_flare(kit, folder, say, watch) as flare:
            flare.wait()
    raise RunError(f"FLARE's server has ended. {kit.folder / LOG} says why.")


def join(kit: Kit, answer: Callable[[bytes], bytes], max_bytes: int, say: Say) -> None:
    """Run a site until it is interrupted. FLARE is started again whenever it ends.

    Orders come through a socket in the private workspace, and are answered one at a time.

    Args:
        kit: The site's kit.
        answer: Returns the answer to an order.
        max_bytes: The size of the largest order that is read.
        say: Shows a line to the user.

    Raises:
        InputError: If its certificate is not valid, or `HTTPS_PROXY` cannot be used.
    """
    _require_flare_on_linux()
    with (
        workspace.exclusive(kit) as folder,
        socket.create_server(str(folder / ORDER_SOCKET), family=socket.AF_UNIX) as listener,
    ):
        listener.settimeout(1)
        through = proxy.for_server(kit.server)
        way = f" through the proxy {through.address}" if through else ""
        say(f"{kit.name!r} dials {kit.server}{way}.")
        watch = _start_watch(kit, say)
        while True:
            with _running_flare(kit, folder, say, watch) as flare:
                while flare.poll() is None:
                    _answer_one_order(listener, answer, max_bytes)
            say(f"FLARE has ended, and starts again. {kit.folder / LOG} says why.")
            time.sleep(RESTART_SECONDS)


def _require_flare_on_linux() -> None:
    kits.require_flare()
    if sys.platform != "linux":
        raise InputError("The server and the sites run on Linux only.")


def _start_watch(kit: Kit, say: Say) -> Watch:
    """Refuse to start with a certificate that is not valid, and watch for all else."""
    fault = certificates.fault(kit, certificates.read(kit.certificate_file), kit.title)
    if fault:
        raise InputError(probe.examine(kit).obstacle or fault)  # The probe can compare clocks.
    watch = Watch(kit, say)
    watch.start()
    return watch


def _require_free_port(port: int) -> None:
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on port {port}: {reason}.") from error


def _answer_one_order(
    listener: socket.socket, answer: Callable[[bytes], bytes], max_bytes: int
) -> None:
    """Answer an order, if one comes before the listener's timeout."""
    with suppress(OSError, EOFError):
        accepted, _ = listener.accept()
        with Connection(accepted.detach()) as relay:
            if relay.poll(ORDER_SECONDS):
                relay.send_bytes(answer(relay.recv_bytes(max_bytes)))


@contextmanager
def _running_flare(
    kit: Kit, folder: Path, say: Say, watch: Watch
) -> Iterator[subprocess.Popen[str]]:
    """Run a party's FLARE in its workspace, and end it with all its children afterwards."""
    prctl = ctypes.CDLL(None).prctl
    search_path = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    variables = {
        "PATH": os.pathsep.join(search_path),
        "TMPDIR": str(folder),
        "NVFL_WORKSPACE": "",
        "FEDKIN_DOOR": str(folder / ORDER_SOCKET),
    }
    flare = subprocess.Popen(
        ["bash", str(folder / KEYS / "sub_start.sh"), "--once"],
        cwd=folder,
        env=workspace.environment(kit) | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    try:
        threading.Thread(target=_follow_output, args=(kit, flare, say, watch), daemon=True).start()
        yield flare
    finally:
        _kill_with_children(flare)


def _kill_with_children(process: subprocess.Popen[str]) -> None:
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    process.kill()
    process.wait()


def _follow_output(kit: Kit, flare: subprocess.Popen[str], say: Say, watch: Watch) -> None:
    """Write FLARE's output to the party's log, and tell the user the little that matters."""
    log = logging.handlers.RotatingFileHandler(
        kit.folder / LOG, maxBytes=MAX_LOG_BYTES, backupCount=1, encoding="utf-8"
    )
    last_news = None
    told = set()  # A refused party dials every few seconds.
    for line in flare.stdout or ():
        log.emit(logging.makeLogRecord({"msg": line.rstrip()}))
        news = next((news for marker, news in NEWS.items() if marker in line), None)
        if news and news != last_news:
            say(news.format(kit.server))
            last_news = news
        drivers_news = line.partition(workspace.NEWS_MARKER)[2].strip()
        if drivers_news and kit.role == "server" and drivers_news not in told:
            say(drivers_news)
            told.add(drivers_news)
        if FAILURE_TO_CONNECT in line:
            watch.check_now()
            last_news = None
    log.close()
