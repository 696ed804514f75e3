"""The driver's way to real sites, through a child process that holds the session with FLARE.

A session that has lost the server is replaced, so that the study hardly notices.
"""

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

EXIT_SECONDS = 10
"""How long the session's process is given to end its job."""
PAUSE_SECONDS = 1.0


class _SessionLost(Exception):
    """The session failed, after the server had been reached at least once."""


def _end_session(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_SECONDS)
    process.kill()
    process.wait()


class FlareTransport:
    """Sends orders to real sites, and brings their answers back. It logs in when first used.

    Args:
        kit: The analyst's kit.
        deadline: The seconds that sites get to find the server again after it has restarted.
        wait: The seconds to wait for a server that is gone.
        say: Shows a line to the user.
    """

    def __init__(self, kit: Kit, deadline: float, wait: float, say: Callable[[str], None]) -> None:
        kits.require_flare()
        self.sites = list(kit.sites)
        self._kit = kit
        self._deadline = deadline
        self._wait = wait
        self._say = say
        self._connection: Connection | None = None
        self._has_reached_server = False
        self._told_notices = False
        self._answered_last_order: dict[str, bool] = {}
        self._session_resources = ExitStack()
        weakref.finalize(self, self._session_resources.close)

    def connected(self) -> list[str]:
        """Return the names of the sites that answer now."""
        answering = self._request("connected")
        return [site for site, flare_name in self._kit.sites.items() if flare_name in answering]

    def exchange(self, orders: Mapping[str, bytes], seconds: float) -> dict[str, bytes]:
        """Send each site its order, and return the answers that come within `seconds`.

        The time counts from a site's last progress, so a slow transfer is never cut short.

        Raises:
            RunError: If the server cannot be reached, or stays away for too long.
        """
        flare_names = self._kit.sites
        texts = {flare_names[site]: b64encode(order).decode() for site, order in orders.items()}
        doubted = [
            flare_names[site]
            for site, answered in self._answered_last_order.items()
            if not answered
        ]
        replies = self._exchange_with_retries(orders=texts, seconds=seconds, doubted=doubted)
        answers = {}
        for site in orders:
            has_answered = flare_names[site] in replies
            self._answered_last_order[site] = has_answered
            if has_answered:
                answers[site] = b64decode(replies[flare_names[site]])
        return answers

    def close(self) -> None:
        """End the session and its job. A later call would open a new one."""
        self._connection = None
        self._session_resources.close()

    def _exchange_with_retries(self, **request: Any) -> dict[str, str]:
        give_up_at = None
        while True:
            try:
                if give_up_at is not None or not self._has_reached_server:
                    self._wait_for_earlier_sites()
                return self._request("exchange", **request)
            except _SessionLost as error:
                if give_up_at is None:
                    self._say("The session with the server broke off. Connecting again.")
                    give_up_at = time.monotonic() + self._wait
                elif time.monotonic() > give_up_at:
                    self._wait = 0  # The command's other runs need not wait as well.
                    raise RunError(
                        f"The server at {self._kit.server} is gone ({error})."
                        " Run the command again when it is back: it goes on from where it was."
                    ) from error

    def _wait_for_earlier_sites(self) -> None:
        """Give the sites that were there before the server's restart time to find it again."""
        expected = {site for site, answered in self._answered_last_order.items() if answered}
        give_up_at = None
        while not expected.issubset(self.connected()):
            if give_up_at is None:  # The time to log in does not count.
                give_up_at = time.monotonic() + self._deadline
            if time.monotonic() > give_up_at:
                return
            time.sleep(PAUSE_SECONDS)

    def _request(self, action: str, **arguments: Any) -> Any:
        """Call a method of the `FlareSession`. A session that fails is closed."""
        if self._connection is None:
            self._require_way_to_server()
        reply = self._ask_session({"do": action, "sites": [*self._kit.sites.values()], **arguments})
        if "result" in reply:
            self._has_reached_server = True
            return reply["result"]
        self.close()
        if self._has_reached_server:
            raise _SessionLost(reply["error"])
        raise RunError(
            f"Cannot log in to the server at {self._kit.server}. `fedkin sites serve` must be"
            " running there, with a folder from the same `fedkin sites init` as"
            f" {self._kit.folder}. ({reply['error']})"
        )

    def _require_way_to_server(self) -> None:
        """Name what would stop a login, and announce once what will stop one soon."""
        from fedkin_pipelines.network import probe  # It needs the `sites` extra.

        diagnosis = probe.examine(self._kit)
        if diagnosis.notices and not self._told_notices:
            self._told_notices = True
            for notice in diagnosis.notices:
                self._say(notice)
        if diagnosis.obstacle is None:
            return
        if self._has_reached_server:
            time.sleep(PAUSE_SECONDS)
            raise _SessionLost(diagnosis.obstacle)
        raise RunError(f"Cannot log in. {diagnosis.obstacle}")

    def _ask_session(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._connection is None:
            self._connection = self._start_session()
        connection = self._connection
        try:
            with suppress(BrokenPipeError):  # A session that has ended may have left its error.
                connection.send_bytes(json.dumps(request).encode())
            return json.loads(connection.recv_bytes())
        except (OSError, EOFError):
            return {"error": f"the session has ended; {self._kit.folder / LOG} says why"}
        except BaseException:
            self.close()
            raise

    def _start_session(self) -> Connection:
        folder = self._session_resources.enter_context(workspace.temporary(self._kit))
        connection, childs_end = Pipe()
        arguments = [str(folder), ANALYST, str(childs_end.fileno())]
        with childs_end, (self._kit.folder / LOG).open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.flare_session", *arguments],
                cwd=folder,
                env=workspace.environment(self._kit),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[childs_end.fileno()],
                start_new_session=True,
            )
        self._session_resources.callback(_end_session, process, connection)
        return connection
