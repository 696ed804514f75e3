"""What the driver may ask of a run's server, wherever that server lives."""

from typing import Protocol

from fedkin.runtime.outcome import RunOutcome
from fedkin.runtime.server import Progress
from fedkin.storage.checkpoints import Checkpointable
from fedkin.user_code.opened_files import Digests


class RunHandle(Checkpointable, Protocol):
    """A `Server` in this process, or a proxy for one in an actor.

    The driver calls `begin` or `restore`, then `advance` until the last round, then `conclude`.
    """

    def begin(self) -> None:
        """Run the method's `start`."""

    def advance(self, last: int, seconds: float) -> Progress:
        """Run rounds up to round `last`, but return early once `seconds` have passed."""

    def conclude(self) -> RunOutcome:
        """Evaluate the last round, and return the run's results."""

    def files_read(self) -> Digests:
        """Return the files that users' code has read since the server was made."""

    def predictors(self, host: int) -> tuple[bytes, list[int]] | None:
        """Return a host's next pack of final predictors and their clients, or None at the end."""
