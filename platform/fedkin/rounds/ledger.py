"""The account of a run. `Federation` writes it as a method works, and the server reads it. Methods never see it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedkin.rounds.messages import OWN_PASSES, HostReply
from fedkin.user_code.opened_files import Digests


@dataclass
class Phase:
    """One stay in a function of the method's server, such as `round` or `evaluate`."""

    name: str = ""
    occasions: int = 0
    clients: list[int] | None = None
    """The copy of the clients' ids that the method has been given."""

    def next_occasion(self) -> str:
        """Return a name for the next call, which is the same whether or not the run was resumed or evaluated."""
        self.occasions += 1
        return f"{self.name} {self.occasions}"


@dataclass
class Ledger:
    phase: Phase = field(default_factory=Phase)
    row: dict[str, Any] = field(default_factory=dict)
    """The figures of the round in hand."""
    scoring_seconds: float = 0.0
    """Of that round's time, what went into diagnostics."""
    scored: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
    """The function and arguments of the latest evaluation."""
    changed: set[int] = field(default_factory=set)
    """The clients whose state has changed since the last checkpoint."""
    engines: set[str] = field(default_factory=set)
    notices: dict[str, None] = field(default_factory=dict)
    opened_files: Digests = field(default_factory=dict)
    """The files that users' code has read, on the server or on any host."""
    final: bool = False
    """Whether training is over, so that the predictors scored now are the run's."""
    variant: int | None = None
    """Which of the method's variants is being evaluated."""
    admitting: bool = False
    """Whether the clients in hand are newcomers."""
    training: bool = False
    """Whether the method's code in hand makes its state, and does not merely evaluate it."""
    asking: list[int] | None = None
    """The clients whose training loss is wanted, to choose among them."""
    own_passes: Counter[int] = field(default_factory=Counter)
    """How often each client has trained through its own rows, since `most_passes` was last called."""
    _noted: tuple[object, dict[str, dict[int, float]]] = field(default_factory=lambda: (None, {}))

    def note(self, engines: set[str], notices: Iterable[str]) -> None:
        self.engines |= engines
        self.notices |= dict.fromkeys(notices)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.row[name] = self.row.get(name, 0) + amount

    def most_passes(self) -> float:
        """Return the most passes that any client has taken through its own rows, and start counting anew."""
        most = max(self.own_passes.values(), default=0.0)
        self.own_passes.clear()
        return most

    def log_means(self, answer: HostReply, sizes: np.ndarray) -> None:
        """Over all of the round's calls. A client's later value replaces its earlier one."""
        self.own_passes.update(answer.notes.pop(OWN_PASSES, {}))
        if self._noted[0] is not self.row:
            self._noted = self.row, {}
        for name, new in answer.notes.items():
            (values := self._noted[1].setdefault(name, {})).update(new)
            clients = sorted(values)
            self.row[name] = float(
                np.average([values[i] for i in clients], weights=np.maximum(sizes[clients], 1))
            )
