"""The record that is kept while a method works.

`Federation` writes it, and the server reads it. Methods never see it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedkin.rounds.messages import OWN_PASSES, HostReply
from fedkin.rounds.phase import Phase
from fedkin.user_code.opened_files import Digests


@dataclass
class Invocation:
    """One run of a function of the method's server, such as `round` or `evaluate`.

    Attributes:
        name: The name of the function.
        occasions: How many calls the function has made so far.
        clients: The copy of the clients' ids that the function has been given, once it asks.
    """

    name: str = ""
    occasions: int = 0
    clients: list[int] | None = None

    def next_occasion(self) -> str:
        """Return a name for the next call, which resuming or evaluating the run does not change."""
        self.occasions += 1
        return f"{self.name} {self.occasions}"


@dataclass
class Ledger:
    """Where a run stands, and what it has counted.

    Attributes:
        phase: What the server is doing.
        invocation: The function of the method that is running.
        row: The figures of the current round.
        scoring_seconds: The part of the current round's time that went into diagnostics.
        scored: The function and the arguments of the latest evaluation.
        changed: The clients whose state has changed since the last checkpoint.
        engines: The engines that have served any client.
        notices: What the user is to be told, as an ordered set.
        opened_files: The files that users' code has read, on the server or on any host.
        own_passes: How often each client has trained through its own rows, since
            `take_most_passes` was last called.
    """

    phase: Phase = field(default_factory=Phase)
    invocation: Invocation = field(default_factory=Invocation)
    row: dict[str, Any] = field(default_factory=dict)
    scoring_seconds: float = 0.0
    scored: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
    changed: set[int] = field(default_factory=set)
    engines: set[str] = field(default_factory=set)
    notices: dict[str, None] = field(default_factory=dict)
    opened_files: Digests = field(default_factory=dict)
    own_passes: Counter[int] = field(default_factory=Counter)
    _logged: dict[str, dict[int, float]] = field(default_factory=dict)
    """What each client has logged under each name, for the row `_logged_row`."""
    _logged_row: dict[str, Any] | None = None

    @contextmanager
    def in_phase(self, **changes: Any) -> Iterator[None]:
        """Change some fields of `phase` for the length of a block."""
        before = self.phase
        self.phase = replace(before, **changes)
        try:
            yield
        finally:
            self.phase = before

    def note(self, engines: Iterable[str], notices: Iterable[str]) -> None:
        """Record the engines that have served, and their notices."""
        self.engines.update(engines)
        self.notices |= dict.fromkeys(notices)

    def tell(self, notice: str) -> None:
        """Record a notice for the user, who is told it once."""
        self.notices[notice] = None

    def count(self, **amounts: int) -> None:
        """Add to some figures of the current round."""
        for name, amount in amounts.items():
            self.row[name] = self.row.get(name, 0) + amount

    def take_most_passes(self) -> float:
        """Return the most passes that any client has taken through its rows, and count anew."""
        most = max(self.own_passes.values(), default=0.0)
        self.own_passes.clear()
        return most

    def log_means(self, reply: HostReply, sizes: np.ndarray) -> None:
        """Put the mean of each figure that clients have logged into the current round's row.

        The mean covers all calls of the round. A client's later value replaces its earlier one.

        Args:
            reply: The reply to the latest call.
            sizes: The number of rows of every client, by which the mean is weighted.
        """
        self.own_passes.update(reply.notes.pop(OWN_PASSES, {}))
        if self._logged_row is not self.row:
            self._logged_row = self.row
            self._logged = {}
        for name, new_values in reply.notes.items():
            by_client = self._logged.setdefault(name, {})
            by_client.update(new_values)
            clients = sorted(by_client)
            values = [by_client[client] for client in clients]
            self.row[name] = float(np.average(values, weights=np.maximum(sizes[clients], 1)))
