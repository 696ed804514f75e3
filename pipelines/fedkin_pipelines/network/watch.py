"""Keeps telling a server or a site, which run for months, what stops them or soon will."""

import threading
import time
from collections.abc import Callable

from fedkin.core.errors import InputError
from fedkin_pipelines.network import probe
from fedkin_pipelines.network.kits import Kit

CHECK_SECONDS = 3600
REPEAT_SECONDS = 86_400
"""A finding that still holds is told again after this long."""


class Watch:
    """Runs the probe at the start, every hour, and whenever FLARE fails to connect.

    Args:
        kit: The server's or the site's kit.
        say: Shows a line to the user.
    """

    def __init__(self, kit: Kit, say: Callable[[str], None]) -> None:
        self._kit = kit
        self._say = say
        self._is_due = threading.Event()
        self._told_at: dict[str, float] = {}

    def start(self) -> None:
        """Begin to watch, on a thread that ends with the process."""
        threading.Thread(target=self._run, daemon=True).start()

    def check_now(self) -> None:
        """Have the next check made at once."""
        self._is_due.set()

    def check(self) -> None:
        """Run the probe once, and tell what is new or has not been told for a day."""
        try:
            diagnosis = probe.examine(self._kit)
        except InputError as error:
            diagnosis = probe.Diagnosis(str(error))
        now = time.monotonic()
        told_at = {}
        for finding in filter(None, [diagnosis.obstacle, *diagnosis.notices]):
            # A finding that quotes a clock is not new just because the clock has moved on.
            subject = finding.partition(" says ")[0]
            told_at[subject] = self._told_at.get(subject, now - REPEAT_SECONDS)
            if told_at[subject] <= now - REPEAT_SECONDS:
                self._say(finding)
                told_at[subject] = now
        self._told_at = told_at

    def _run(self) -> None:
        while True:
            self.check()
            self._is_due.wait(CHECK_SECONDS)
            self._is_due.clear()
