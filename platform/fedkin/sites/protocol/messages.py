"""The orders that the coordinator gives to sites, and their replies.

Both ends check messages against these types, and their fields' names are the keys on the wire.
The messages about the data are in `agreement`.
"""

from dataclasses import dataclass
from typing import Any

from fedkin.core.errors import RunError
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement
from fedkin.sites.protocol.masked_sums import MaskedValues
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.wire import Message


@dataclass(frozen=True)
class RunManifest:
    """All that a site needs in order to set a run up for itself."""

    config: dict[str, Any]
    """The run's resolved config, without what the agreement says."""
    agreement: Agreement
    token: str = ""
    """The name of the analyst's results folder. From another, the same order is new work."""


@dataclass(frozen=True)
class CallRequest:
    """What all sites are told when they are to run one of the method's functions."""

    brief: RunManifest
    """The run. Each order carries it, so that a site may restart between any two."""
    function: str
    round: int
    evaluating: bool = False
    gather: bool = False
    """Whether the server needs each upload by itself."""
    present: tuple[int, ...] = ()
    """The clients that are scored together."""
    salt: str = ""
    """A random text, which gives each scoring new masks."""
    run: str | None = None
    """At the last scoring, the id of the run, whose results the site is to keep."""
    occasion: str = ""
    """It tells apart the calls of one round, for their random streams."""


@dataclass(frozen=True)
class CallReply:
    """A site's reply to a call. What the function returned and sent is in the message's pack."""

    state: str | None
    """The hash of the client's new state, if it has one."""
    work: tuple[int, int, int, int, int, int, float] | None
    """The fields of `ClientWork`, if the client has done any."""
    bytes_up: int
    notes: dict[str, float]
    """The figures that the method has recorded."""
    stacked: bool
    """Whether the stacked engine served the call."""
    dropped: bool
    private_steps: int
    """The steps of DP-SGD in this run so far, including those of replies that came too late."""


@dataclass(frozen=True)
class ScoreReply:
    """A site's reply to a scoring."""

    values: dict[str, dict[str, float | None]]
    """The site's own scores, by part and by measure."""
    hidden: MaskedValues
    """The site's part of the counts from which the scores over all sites come."""
    cluster: int | None
    notes: dict[str, float]
    private_steps: int


@dataclass(frozen=True)
class MaskedSumsReply:
    """A site's reply to an order that asks only for a masked sum."""

    hidden: MaskedValues


def encode_order(kind: str, common: Any = None, personal: Any = None, pack: bytes = b"") -> bytes:
    """Return an order as bytes.

    Args:
        kind: What the site is to do.
        common: What all sites are told alike.
        personal: What only this site is told.
        pack: The order's tensors.
    """
    return Message({"kind": kind, "common": common, "own": personal}, pack).encode()


def decode_reply(site: str, order: bytes, data: bytes) -> Message:
    """Decode and check the bytes with which a site has replied to an order.

    Raises:
        SiteRefusal: If the site refuses the order, or its reply is not valid.
        RunError: If the site met an error.
    """
    try:
        reply = wire.decode(data)
        if reply.head.get("order") != wire.id_of(order):
            raise SiteRefusal("it is the answer to another order")
    except SiteRefusal as error:
        raise SiteRefusal(f"The answer of the site {site!r} is not taken: {error}.") from error
    if "refusal" in reply.head:
        raise SiteRefusal(f"The site {site!r} refuses: {reply.head['refusal']!s:.500}.")
    if "answer" not in reply.head:
        raise RunError(
            f"The site {site!r} met an error. Its text may quote rows, so it stays there: the"
            f" site's administrator finds it in errors.log, under {wire.id_of(order)}."
        )
    return reply
