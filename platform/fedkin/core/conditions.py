"""The sections of a config that set conditions. Each is off until one of its keys is set."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedkin.core.errors import InputError, RunError
from fedkin.core.options import option

SECTIONS = ("privacy", "faulty", "aggregate", "compress", "time")

# The cases in which an option has an effect.
SYNC = {"mode": ["sync"]}
CLIENT = {"unit": ["client"]}
ROBUST = {"rule": ["median", "trimmed", "krum", "multi-krum", "geomedian", "clipped"]}


class ConditionNotTaken(InputError):
    """A run is refused before training, because it does not go with one of its conditions."""


class ConditionRefused(RunError):
    """A method does something that a condition cannot take. A dry run finds it before training."""

    def __init__(self, condition: str, why: str) -> None:
        super().__init__(f"cannot take {condition}: {why}")


@dataclass(frozen=True)
class Privacy:
    """The `privacy` section: differential privacy for rows or for clients."""

    unit: Literal["row", "client"] = option(
        "row",
        "What is hidden: one row, or one person under `split.by` (DP-SGD);"
        " or all of one client's updates.",
    )
    epsilon: float | None = option(
        None, "ε for the whole run, from which the noise is found.", above=0
    )
    delta: float = option(1e-5, "δ.", above=0, below=1)
    clip: float = option(
        1.0, "C: the cap on the norm of a row's gradient, or of a client's update.", above=0
    )
    noise: float | None = option(
        None, "z, in place of `epsilon`: the noise's deviation over C.", least=0
    )
    adaptive: bool = option(False, "Move C towards the median norm, from `clip`.", when=CLIENT)
    turns: int | None = option(
        None,
        "Where `time` picks clients, the most turns of each; null is twice their mean.",
        least=1,
    )

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise is None):
            raise ValueError("give one of epsilon and noise")


@dataclass(frozen=True)
class Faulty:
    """The `faulty` section: simulated clients that send wrong updates."""

    kind: Literal["label-flip", "sign-flip", "noise", "ipm", "alie"] = option(
        "sign-flip", "What a faulty client does."
    )
    fraction: float = option(
        0.2, "The share of clients that are faulty. Only the others are scored.", least=0, below=1
    )
    scale: float | None = option(
        None,
        "τ of `ipm` (null is 2) and `alie` (1.5), or the deviation of `noise` (1).",
        above=0,
        when={"kind": ["noise", "ipm", "alie"]},
    )


@dataclass(frozen=True)
class Aggregate:
    """The `aggregate` section: a robust rule in place of the mean."""

    rule: Literal["mean", "median", "trimmed", "krum", "multi-krum", "geomedian", "clipped"] = (
        option("trimmed", "What stands in for the mean of the updates.")
    )
    tolerate: float = option(
        0.2, "The share of a round's updates that may be faulty.", least=0, below=0.5, when=ROBUST
    )
    before: Literal["nnm", "buckets", "none"] = option(
        "nnm",
        "First mix each update with its nearest neighbours, or average random pairs.",
        when=ROBUST,
    )


@dataclass(frozen=True)
class Compress:
    """The `compress` section: how the clients' uploads are encoded."""

    kind: Literal["float16", "int8", "qsgd", "topk"] = option(
        "int8", "How the changes of weights go up."
    )
    fraction: float = option(
        0.01, "The share of entries that are sent.", above=0, most=1, when={"kind": ["topk"]}
    )
    levels: int = option(7, "s: the levels above 0.", least=1, most=127, when={"kind": ["qsgd"]})


@dataclass(frozen=True)
class Time:
    """The `time` section: a simulated clock, with slow and unavailable devices."""

    devices: str = option("phones", "`uniform`, `phones`, or a table of profiles.")
    mode: Literal["sync", "fedbuff", "fedasync"] = option(
        "sync", "Without `sync`, a round is one step of the server."
    )
    target: float | None = option(None, "The score whose time is reported, as `seconds_to_target`.")
    deadline: float | None = option(None, "Seconds after which a round closes.", above=0, when=SYNC)
    invite: float = option(
        1.0, "Invite this many times train.per_round, and take the first.", least=1, when=SYNC
    )
    select: Literal["random", "oort", "power-of-choice"] = option(
        "random", "Who is invited.", when=SYNC
    )
    quorum: int = option(1, "A round with fewer replies is skipped.", least=1, when=SYNC)
    online: float = option(
        1.0, "The share of the time for which a client is available.", above=0, most=1
    )
    spell: float = option(600.0, "The mean length of a spell online, in seconds.", above=0)
    buffer: int = option(
        10, "K: the updates for one step, if so many train.", least=1, when={"mode": ["fedbuff"]}
    )
    rate: float | None = option(
        None,
        "η of `fedbuff` (null is 1), or α of `fedasync` (0.6).",
        above=0,
        when={"mode": ["fedbuff", "fedasync"]},
    )

    @property
    def picks(self) -> bool:
        """Whether the clock changes who takes part. Otherwise it only times the rounds."""
        return (
            self.mode != "sync"
            or self.deadline is not None
            or self.invite != 1
            or self.select != "random"
            or self.quorum != 1
            or self.online != 1
        )


class Cost(NamedTuple):
    """What one round costs one client.

    Attributes:
        down: The bytes that it receives.
        up: The bytes that it sends.
        epochs: Its passes over its own rows.
        other_rows: The public rows that it trains on, counted once for each epoch.
    """

    down: float = 0.0
    up: float = 0.0
    epochs: float = 0.0
    other_rows: float = 0.0


@dataclass(frozen=True, eq=False)
class Conditions:
    """The sections of a config that set conditions, and what planning has derived from them.

    It is true if any section is set.

    Attributes:
        noise: The noise multiplier z of the members.
        newcomer_noise: The noise multiplier of the newcomers, under row privacy.
        silent: Whether nothing leaves any client, so that privacy needs no noise.
        most_turns: The most turns of each client, where time picks clients under privacy.
        most_steps: The steps of DP-SGD for which each client's noise was found. The last entry is
            the central trainer's.
        people: Under row privacy and `split.by`, a number for the person of each row.
        cost: What an ordinary round costs a client, as the dry run has found it.
        profiles: Each client's seconds for a row, and Mbit/s down and up, [clients, 3].
    """

    privacy: Privacy | None = None
    faulty: Faulty | None = None
    aggregate: Aggregate | None = None
    compress: Compress | None = None
    time: Time | None = None
    noise: float = 0.0
    newcomer_noise: float = 0.0
    silent: bool = False
    most_turns: int | None = None
    most_steps: np.ndarray | None = None
    people: np.ndarray | None = None
    cost: Cost = Cost()
    profiles: np.ndarray | None = None

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in SECTIONS)

    def people_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the person of each of these rows, or None if each row is one."""
        return None if self.people is None else self.people[rows]

    @property
    def unit(self) -> str | None:
        """The unit of privacy, `row` or `client`, or None without privacy."""
        return self.privacy.unit if self.privacy else None

    @property
    def robust(self) -> bool:
        """Whether a robust rule takes the place of the mean."""
        return bool(self.aggregate and self.aggregate.rule != "mean")

    @property
    def picks(self) -> bool:
        """Whether the simulated clock decides who takes part."""
        return bool(self.time and self.time.picks)

    @property
    def is_async(self) -> bool:
        """Whether the server steps as updates arrive, without waiting for a whole cohort."""
        return bool(self.time and self.time.mode != "sync")

    @property
    def flips_labels(self) -> bool:
        """Whether faulty clients train honestly, but on flipped labels."""
        return bool(self.faulty and self.faulty.kind == "label-flip")

    @property
    def forges_updates(self) -> bool:
        """Whether faulty clients send forged updates."""
        return self.faulty is not None and not self.flips_labels

    @property
    def has_error_feedback(self) -> bool:
        """Whether a client adds what compression has held back to its next update."""
        return bool(self.compress and self.compress.kind == "topk" and self.unit != "client")

    @property
    def drops_diverged_clients(self) -> bool:
        """Whether an update that is not finite is left out, and does not end the run."""
        return self.robust or self.unit == "client"

    @property
    def weighs_clients_equally(self) -> bool:
        """Whether the means ignore the weights that clients give their updates."""
        return self.robust or self.unit == "client" or self.is_async

    @property
    def gathered_for(self) -> str | None:
        """The first condition that needs each update by itself, as a message names it, if any."""
        if self.unit == "client":
            return "privacy.unit=client"
        if self.aggregate and self.robust:
            return f"aggregate.rule={self.aggregate.rule}"
        if self.faulty and self.forges_updates:
            return f"faulty.kind={self.faulty.kind}"
        if self.time and self.is_async:
            return f"time.mode={self.time.mode}"
        return None
