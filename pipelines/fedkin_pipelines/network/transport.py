"""The driver's end of the courier. It replaces one that has lost the server, so that the study hardly notices."""

import json
import subprocess
import sys
import time
import weakref
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from fedkin.core.errors import RunError
from fedkin_pipelines.network import kits, workspace
from fedkin_pipelines.network.kits import ANALYST, LOG, Kit

PARTING_SECONDS, PAUSE_SECONDS = 10, 1.0


class _Broken(Exception):
    pass


def _part_with(courier: subprocess.Popen[bytes], line: Connection) -> None:
    line.close()
    with suppress(subprocess.TimeoutExpired):
        courier.wait(PARTING_SECONDS)
    courier.kill()
    courier.wait()


class FlareTransport:
    def __init__(self, kit: Kit, deadline: float, wait: float, say: Callable[[str], None]) -> None:
        kits.require_flare()
        self._kit, self._deadline, self._wait, self._say = kit, deadline, wait, say
        self.sites = list(kit.sites)
        self._line: Connection | None = None
        self._stack, self._reached = ExitStack(), False
        self._answering: dict[str, bool] = {}
        weakref.finalize(self, self._stack.close)

    def _open(self) -> Connection:
        home = self._stack.enter_context(workspace.made(self._kit))
        line, theirs = Pipe()
        with theirs, (self._kit.folder / LOG).open("w") as log:
            command = [
                sys.executable,
                "-m",
                f"{__package__}.flare_session",
                str(home),
                ANALYST,
                str(theirs.fileno()),
            ]
            quiet: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": log,
                "stderr": log,
                "cwd": home,
            }
            courier = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], start_new_session=True, **quiet
            )
        self._stack.callback(_part_with, courier, line)
        return line

    def close(self) -> None:
        self._line = None
        self._stack.close()

    def _request(self, do: str, **request: Any) -> Any:
        self._line = line = self._line or self._open()
        try:
            with suppress(BrokenPipeError):  # its last words are still to be read
                line.send_bytes(
                    json.dumps(
                        {"do": do, "sites": list(self._kit.sites.values()), **request}
                    ).encode()
                )
            reply = json.loads(line.recv_bytes())
        except (OSError, EOFError):
            reply = {"error": f"the session has ended; {self._kit.folder / LOG} says why"}
        except BaseException:
            self.close()
            raise
        if "result" in reply:
            self._reached = True
            return reply["result"]
        self.close()
        if self._reached:
            raise _Broken(reply["error"])
        raise RunError(
            f"Cannot log in to the server at {self._kit.server}. `fedkin sites serve` must be running there, with a"
            f" folder from the same `fedkin sites init` as {self._kit.folder}. ({reply['error']})"
        )

    def connected(self) -> list[str]:
        found = self._request("connected")
        return [name for name, known_as in self._kit.sites.items() if known_as in found]

    def exchange(self, orders: Mapping[str, bytes], seconds: float) -> dict[str, bytes]:
        known_as, until = self._kit.sites, None
        texts = {known_as[site]: b64encode(order).decode() for site, order in orders.items()}
        doubted = [known_as[site] for site, answered in self._answering.items() if not answered]
        while True:
            try:
                if until or not self._reached:
                    self._await_return()
                found = self._request("exchange", orders=texts, seconds=seconds, doubted=doubted)
                break
            except _Broken as error:
                if until and time.monotonic() > until:
                    self._wait = 0
                    raise RunError(
                        f"The server at {self._kit.server} is gone ({error}). Run the command again when it is back:"
                        " it goes on from where it was."
                    ) from error
                if not until:
                    self._say("The session with the server broke off. Connecting again.")
                until = until or time.monotonic() + self._wait
        self._answering |= {site: known_as[site] in found for site in orders}
        return {
            site: b64decode(found[known_as[site]]) for site in orders if known_as[site] in found
        }

    def _await_return(self) -> None:
        """After the server's restart, the sites that were there get a deadline to find it again."""
        expected, until = {site for site, answered in self._answering.items() if answered}, None
        while not expected.issubset(self.connected()):
            if time.monotonic() > (until := until or time.monotonic() + self._deadline):
                break
            time.sleep(PAUSE_SECONDS)
